#pragma once

#include <set>

#include "text/conversation.h"
#include "text/jinja/template.h"
#include "text/tokenizers/settings.h"

namespace finetune::chat {

// A conversation as Jinja values.
struct Dialogue {
  jinja::Values messages;
  jinja::Value tools = jinja::None{};
  jinja::Dict variables;
};

// Disguises the tags around reasoning, so that a template keeps the reasoning. Format::render restores the tags.
std::string hide_think_tags(std::string text);

// In bytes, ascending.
struct Answers {
  std::vector<Span> learned;  // the assistant's turns, from after each role header
  std::vector<Span> masked;   // the parts of those turns that the data marks as not learned, and any tools' results
};

// One chat template, which can also locate the assistant's turns in its output.
class Format {
 public:
  Format(tokenizers::TemplateSource source, jinja::Dict variables);

  const tokenizers::TemplateSource& source() const { return source_; }
  // A content that has pictures becomes a list of parts, as does any content if the template takes only those.
  Dialogue to_dialogue(const Conversation& conversation) const;
  jinja::Rendering render(const Dialogue& dialogue, bool generation_prompt = false) const;
  // Nothing if the template rejects the dialogue.
  std::optional<std::string> try_render(const Dialogue& dialogue, bool generation_prompt = false) const;

  // Whether the word occurs in the template's source, as a name or inside a string.
  bool mentions(std::string_view word) const { return words_.contains(word); }

  bool is_harmony() const { return is_harmony_; }  // see text/harmony.h
  bool is_gemma() const { return is_gemma_; }      // see text/gemma_chat.h
  // Whether the template puts a reasoning block before an answer even if the answer starts with one.
  bool doubles_reasoning() const { return doubles_reasoning_; }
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

  tokenizers::TemplateSource source_;
  jinja::Template template_;
  jinja::Dict variables_;
  std::set<std::string, std::less<>> words_;
  bool is_harmony_;
  bool is_gemma_;
  bool doubles_reasoning_ = false;
  bool needs_parts_ = false;
  std::string opening_;
  std::string sample_header_;
  std::vector<std::string> endings_;
};

// Adapts the conversation so that the template drops or doubles as little as possible, and adds remarks on the rest.
// An omission that matters is an InputError. The rules are stricter for a `learned` conversation than for a prompt.
Conversation fit_to(const Format& format, Conversation conversation, bool keep_reasoning, bool learned);

}  // namespace finetune::chat
