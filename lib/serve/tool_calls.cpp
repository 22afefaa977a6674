#include "serve/tool_calls.h"

#include "base/strings.h"
#include "serve/answers.h"

namespace finetune {
namespace {

constexpr std::string_view kCallOpen = "<tool_call>";
constexpr std::string_view kCallClose = "</tool_call>";
constexpr std::string_view kPythonTag = "<|python_tag|>";

std::optional<ToolCall> read_tool_call(std::string_view text) {
  try {
    const Json call = parse_json(text, "a call");
    const char* key = call.contains("arguments") ? "arguments" : "parameters";
    if (!call.contains("name") || !call["name"].is_string() || !call.contains(key)) return std::nullopt;
    const OrderedJson arguments = OrderedJson::parse(text)[key];
    return ToolCall{call["name"], arguments.is_string() ? arguments.get<std::string>() : dump_json(arguments)};
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// Llama 3's answer is nothing but {"name", "parameters"}, or several with semicolons between them.
std::vector<ToolCall> read_bare_calls(std::string_view text) {
  text = trim(text);
  if (text.starts_with(kPythonTag)) text = trim(text.substr(kPythonTag.size()));
  std::vector<ToolCall> calls;
  for (size_t end = 0; text.starts_with('{') && end != std::string_view::npos;) {
    end = text.find(';', end + 1);
    const std::optional<ToolCall> call = read_tool_call(text.substr(0, end));
    if (!call) continue;  // the semicolon may be within a string
    calls.push_back(*call);
    text = end == std::string_view::npos ? "" : trim(text.substr(end + 1));
    end = 0;
  }
  return text.empty() ? calls : std::vector<ToolCall>();
}

}  // namespace

ParsedAnswer parse_tool_calls(std::string_view text) {
  ParsedAnswer parsed{.calls = read_bare_calls(text)};
  if (!parsed.calls.empty()) return parsed;
  for (size_t open = 0; (open = text.find(kCallOpen)) != std::string_view::npos;) {
    const size_t close = std::min(text.find(kCallClose, open), text.size());
    const size_t end = std::min(close + kCallClose.size(), text.size());
    const std::optional<ToolCall> call =
        read_tool_call(text.substr(open + kCallOpen.size(), close - open - kCallOpen.size()));
    parsed.content += text.substr(0, call ? open : end);
    if (call) parsed.calls.push_back(*call);
    text.remove_prefix(end);
  }
  parsed.content += text;
  if (!parsed.calls.empty()) parsed.content.erase(parsed.content.find_last_not_of(" \t\r\n") + 1);
  return parsed;
}

size_t before_tool_calls(std::string_view text) {
  const std::string_view start = trim(text);
  if (start.starts_with('{') || start.starts_with(kPythonTag) || kPythonTag.starts_with(start)) return 0;
  const size_t end = std::min(text.find(kCallOpen), text.size() - overlap_with(text, kCallOpen));
  return text.substr(0, end).find_last_not_of(" \t\r\n") + 1;
}

}  // namespace finetune
