#pragma once

#include "base/json.h"

// The calls in an answer's text, in Qwen's format or in Llama 3's.
namespace finetune {

struct ToolCall {
  std::string name;
  std::string arguments;  // JSON
};

struct ParsedAnswer {
  std::string content;
  std::vector<ToolCall> calls;
};

// Text that is no well-formed call stays in the content.
ParsedAnswer parse_tool_calls(std::string_view text);

// How much of an unfinished answer is surely content.
size_t before_tool_calls(std::string_view text);

}  // namespace finetune
