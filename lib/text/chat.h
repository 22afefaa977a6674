#pragma once

#include <cstdint>
#include <ctime>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/json.h"
#include "text/tokenizer.h"

namespace finetune {

// OpenAI's form. Templates print objects in the order of their keys, so that order is kept.
struct Conversation {
  OrderedJson messages;  // [{"role", "content", "tool_calls", ...}]
  OrderedJson tools;     // a list, or null
};

// From OpenAI messages or ShareGPT turns. Either argument may also be a string that holds the JSON, as a CSV cell does.
// Anything else is an InputError that names the turn; the caller adds the file and row.
Conversation read_conversation(const OrderedJson& turns, const OrderedJson& tools = nullptr);

struct EncodedChat {
  static constexpr int32_t kIgnored = -100;

  std::vector<int32_t> input_ids;
  std::vector<int32_t> labels;  // unshifted: the id itself where it is learned, else kIgnored
};

// A model's Jinja chat template. Safe to use from many threads at once.
// A conversation that the template rejects is an InputError; the caller adds the file and row.
class ChatTemplate {
 public:
  // The template in `template_file`, else the model folder's own. The special tokens always come from the folder.
  // Some templates print the date of `now`, so a resumed run should pass the time at which it first started.
  explicit ChatTemplate(const fs::path& model_folder, const std::optional<fs::path>& template_file = std::nullopt,
                        std::time_t now = std::time(nullptr));
  ChatTemplate(ChatTemplate&&) noexcept;
  ~ChatTemplate();

  // Both texts hold their special tokens already: encode them with Specials::Omit.
  std::string render(const Conversation& conversation) const;
  // Followed by the header of an assistant's turn, for the model to continue.
  std::string render_prompt(const Conversation& conversation) const;

  // Learns the assistant's turns and their end-of-turn tokens. A conversation without such a turn learns nothing.
  EncodedChat encode(const Conversation& conversation, const Tokenizer& tokenizer) const;
  // A warning for each kind of thing that the template has left out of the conversations encoded so far.
  std::set<std::string> omissions() const;
  // The token that ends an assistant's turn, at which generation should stop.
  std::optional<int32_t> end_of_turn_id(const Tokenizer& tokenizer) const;

  // A hash of all that shapes the text.
  std::string fingerprint() const;

 private:
  struct State;
  std::unique_ptr<const State> state_;
};

}  // namespace finetune
