#pragma once

#include "text/answer_reader.h"

// Gemma 4's chat format. One turn of the model holds its reasoning, its calls, the tools' results and its answer:
//
//   <|channel>thought\nREASONING\n<channel|><|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>}<tool_call|>
//   <|tool_response>RESULT<tool_response|>ANSWER<turn|>
//
// The model stops at the first <|tool_response>, and must not learn the results.
namespace finetune::gemma_chat {

constexpr std::string_view kReasoningOpen = "<|channel>thought\n";
constexpr std::string_view kReasoningClose = "<channel|>";
constexpr std::string_view kCallOpen = "<|tool_call>";
constexpr std::string_view kCallClose = "<tool_call|>";
constexpr std::string_view kQuote = "<|\"|>";
constexpr std::string_view kResultOpen = "<|tool_response>";
constexpr std::string_view kResultClose = "<tool_response|>";

// The tools' results within a turn, after the token at which the model stops.
std::optional<Span> find_results(std::string_view text, Span turn);

class Reader final : public AnswerReader {
 public:
  explicit Reader(const Tokenizer& tokenizer) : tokenizer_(&tokenizer) {}

  std::vector<int32_t> add(int32_t token) override;
  std::vector<int32_t> finish() override;

 private:
  enum class Place { Text, ChannelName, Call };

  const Tokenizer* tokenizer_;
  Place place_ = Place::Text;
  std::string call_;
};

}  // namespace finetune::gemma_chat
