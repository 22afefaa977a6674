#pragma once

#include <string>

#include "text/tokenizer.h"

// Harmony is gpt-oss's chat format. An assistant's turn is a series of messages, each with a header and a body:
//
//   <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>ANSWER<|return|>
//    to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS<|call|>
//
// So <|end|> does not end a turn, although the template writes that token after the answers of earlier turns.
namespace finetune::harmony {

constexpr std::string_view kChannel = "<|channel|>";
constexpr std::string_view kMessage = "<|message|>";
constexpr std::string_view kEnd = "<|end|>";
constexpr std::string_view kReturn = "<|return|>";
constexpr std::string_view kCall = "<|call|>";

// Nothing unless the marker is one token.
std::optional<int32_t> id_of(std::string_view marker, const Tokenizer& tokenizer);

// Rewrites an answer, as its tokens come, in the form that other models write: reasoning between <think> tags, then
// plain text, and calls between <tool_call> tags. An answer that does not start with a header is left as it is.
class Reader {
 public:
  explicit Reader(const Tokenizer& tokenizer) : tokenizer_(&tokenizer) {}

  // Both return the tokens that are now known.
  std::vector<int32_t> add(int32_t token);
  std::vector<int32_t> finish();

 private:
  std::vector<int32_t> open_body();
  std::vector<int32_t> tokens_of(std::string_view text) const;

  const Tokenizer* tokenizer_;
  bool in_header_ = true;
  bool is_first_ = true;  // of the answer's messages
  std::string header_;
  std::vector<int32_t> held_;  // the first header's tokens
  std::string_view closing_;   // of the open body
};

}  // namespace finetune::harmony
