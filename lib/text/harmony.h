#pragma once

#include "text/answer_reader.h"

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

// An answer that does not start with a header is left as it is.
class Reader final : public AnswerReader {
 public:
  explicit Reader(const Tokenizer& tokenizer) : tokenizer_(&tokenizer) {}

  std::vector<int32_t> add(int32_t token) override;
  std::vector<int32_t> finish() override;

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
