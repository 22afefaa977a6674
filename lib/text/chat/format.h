#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/jinja/template.h"

namespace finetune::chat {

struct Source {
  std::string text;
  std::string name;  // for messages
};

struct Dialogue {
  jinja::Values messages;
  jinja::Value tools = jinja::None{};
};

// One template, and where in its output the assistant speaks.
class Format {
 public:
  Format(Source source, jinja::Dict variables);

  const Source& source() const { return source_; }
  jinja::Rendering render(const Dialogue& dialogue, bool generation_prompt = false) const;
  // Nothing if the template rejects the dialogue.
  std::optional<std::string> try_render(const Dialogue& dialogue, bool generation_prompt = false) const;

  // The bytes of the assistant's turns that are to be learned, from after each role header.
  std::vector<Span> answers(const Dialogue& dialogue, const jinja::Rendering& rendering) const;
  // What follows an answer: up to the next question, and at the end of the text. Empty if unknown.
  const std::vector<std::string>& endings() const { return endings_; }

 private:
  struct Turn {
    Span bytes;
    bool learned;
  };

  void study_sample();
  std::vector<Turn> turns(const Dialogue& dialogue, const jinja::Rendering& rendering) const;
  std::vector<Turn> turns_by_prefix(const Dialogue& dialogue, std::string_view text) const;
  std::string prompted_header(const Dialogue& dialogue, std::string_view before_turn) const;

  Source source_;
  jinja::Template template_;
  jinja::Dict variables_;
  std::string sample_header_;
  std::vector<std::string> endings_;
};

}  // namespace finetune::chat
