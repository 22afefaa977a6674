#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "text/conversation.h"
#include "text/jinja/template.h"

namespace finetune::chat {

struct Source {
  std::string text;
  std::string name;  // for messages
};

// A conversation as a template takes it.
struct Dialogue {
  jinja::Values messages;
  jinja::Value tools = jinja::None{};
  jinja::Dict variables;
};

Dialogue to_dialogue(const Conversation& conversation);

// Makes `<think>` and `</think>` unknown to a template, which then leaves what is between them alone. Rendering
// restores them.
std::string hide_think_tags(std::string text);

// In bytes, ascending.
struct Answers {
  std::vector<Span> learned;  // the assistant's turns, from after each role header
  std::vector<Span> masked;   // the pieces of those that are not learned after all
};

// One template, and where in its output the assistant speaks.
class Format {
 public:
  Format(Source source, jinja::Dict variables);

  const Source& source() const { return source_; }
  jinja::Rendering render(const Dialogue& dialogue, bool generation_prompt = false) const;
  // Nothing if the template rejects the dialogue.
  std::optional<std::string> try_render(const Dialogue& dialogue, bool generation_prompt = false) const;

  // Whether the template has the word as a name of its own, or in a string.
  bool mentions(std::string_view word) const { return words_.contains(word); }

  Answers answers(const Dialogue& dialogue, const jinja::Rendering& rendering,
                  const std::map<size_t, std::vector<Piece>>& pieces) const;
  // What comes before the first question. Empty if unknown.
  const std::string& opening() const { return opening_; }
  // What follows an answer: up to the next question, and at the end of the text. Empty if unknown.
  const std::vector<std::string>& endings() const { return endings_; }

 private:
  struct Turn {
    Span bytes;
    size_t message;
  };

  void study_sample();
  std::vector<Turn> turns(const Dialogue& dialogue, const jinja::Rendering& rendering) const;
  std::vector<Turn> turns_by_prefix(const Dialogue& dialogue, std::string_view text) const;
  std::string prompted_header(const Dialogue& dialogue, std::string_view before_turn) const;

  Source source_;
  jinja::Template template_;
  jinja::Dict variables_;
  std::set<std::string, std::less<>> words_;
  std::string opening_;
  std::string sample_header_;
  std::vector<std::string> endings_;
};

}  // namespace finetune::chat
