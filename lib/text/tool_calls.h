#pragma once

#include "base/json.h"

// The calls in an answer's text, in one of Qwen's two formats, or in Llama 3's, Mistral's or Granite's.
namespace finetune {

constexpr std::string_view kReasoningOpen = "<think>";
constexpr std::string_view kReasoningClose = "</think>";
constexpr std::string_view kCallOpen = "<tool_call>";
constexpr std::string_view kCallClose = "</tool_call>";

// The value of a model's text, if the whole text is JSON. An integer beyond 64 bits is a binary value of its digits.
std::optional<OrderedJson> read_json_answer(std::string_view text);

struct ToolCall {
  std::string name;
  std::string arguments;  // JSON
};

struct ParsedAnswer {
  std::string content;
  std::vector<ToolCall> calls;
};

// Reasoning stays in the content with any calls inside it, as does text that is not a well-formed call.
ParsedAnswer parse_tool_calls(std::string_view text, bool starts_in_reasoning, const OrderedJson& tools);

// Follows an unfinished answer, and reads each byte once.
class ContentWatch {
 public:
  explicit ContentWatch(bool starts_in_reasoning) : reasoning_(starts_in_reasoning) {}

  // How much of the text is surely content. `text` must extend the text of the previous call.
  size_t sure_bytes(std::string_view text);

 private:
  bool reasoning_;
  size_t read_ = 0;
  size_t sure_ = 0;  // without white space at the end, which a call may follow
};

}  // namespace finetune
