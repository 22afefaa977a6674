#pragma once

#include <ctime>

#include "base/files.h"
#include "text/answer_reader.h"
#include "text/conversation.h"

namespace finetune {
namespace chat {
class Format;
}

struct EncodedChat {
  static constexpr int32_t kIgnored = -100;

  std::vector<int32_t> input_ids;
  std::vector<int32_t> labels;  // unshifted: the id itself where it is learned, else kIgnored
  std::vector<Remark> remarks;  // from reading the conversation, and on what the template left out
};

// How a template writes a tool call. `Tagged`, which is Qwen's JSON between <tool_call> tags, also stands for any
// format that is not listed.
enum class CallFormat { Tagged, FunctionTags, BareJson, Harmony, Gemma };

struct ChatOptions {
  std::optional<fs::path> template_file;  // in place of the model folder's own
  std::time_t now = std::time(nullptr);   // some templates print the date, so a resumed run passes its first start
  OrderedJson variables;                  // an object, or null; a conversation's own variables take precedence
  bool keep_reasoning = false;
  std::optional<std::string> template_text;  // in place of any file
};

// A model's Jinja chat template. Safe to use from many threads at once.
// A conversation that the template rejects, or would lose a vital part of, is an InputError. The caller adds the row.
class ChatTemplate {
 public:
  // The special tokens always come from the folder.
  explicit ChatTemplate(const fs::path& model_folder, const ChatOptions& options = {});
  ChatTemplate(ChatTemplate&&) noexcept;
  ~ChatTemplate();

  // Whether the model has a chat template, usable or not.
  static bool is_in(const fs::path& model_folder);

  // Both texts hold their special tokens already: encode them with Specials::Omit.
  std::string render(const Conversation& conversation) const;
  // Followed by the header of an assistant's turn, for the model to continue.
  std::string render_prompt(const Conversation& conversation) const;

  // Learns the assistant's turns and their end-of-turn tokens. A conversation without such a turn learns nothing.
  EncodedChat encode(const Conversation& conversation, const Tokenizer& tokenizer) const;
  // The token that ends an assistant's turn, at which generation should stop.
  std::optional<int32_t> end_of_turn_id(const Tokenizer& tokenizer) const;

  // The token after which the model awaits a tool's result, in a format where a call does not end the turn.
  std::optional<int32_t> end_of_call_id(const Tokenizer& tokenizer) const;
  CallFormat call_format() const;
  std::unique_ptr<AnswerReader> answer_reader(const Tokenizer& tokenizer) const;

  // The template's text, unless the model has a second template for tool use.
  std::optional<std::string> sole_source() const;
  // A hash of everything in the model's files that affects the text.
  std::string fingerprint() const { return fingerprint_; }

 private:
  const chat::Format& format_for(const Conversation& conversation) const;
  Conversation fitted(Conversation conversation, bool learned = false) const;

  ChatOptions options_;
  std::vector<chat::Format> formats_;  // the default template, then the model's template for tool use, if any
  std::string fingerprint_;
};

}  // namespace finetune
