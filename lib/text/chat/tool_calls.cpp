#include "text/chat/tool_calls.h"

#include "base/error.h"
#include "base/strings.h"
#include "text/chat/fields.h"
#include "text/jinja/from_json.h"

namespace finetune::chat {
namespace {

// {"type": "function", "function": {...}}, which older data gives without the wrapping.
OrderedJson wrapped(const OrderedJson& entry) {
  if (entry.contains("function") || !entry.contains("name")) return entry;
  return {{"type", "function"}, {"function", entry}};
}

// OpenAI writes the arguments as a string of JSON, which a template would quote a second time.
OrderedJson read_arguments(const OrderedJson& given, Conversation& conversation) {
  OrderedJson arguments = unpacked(given, "a tool call's arguments");
  while (arguments.is_string()) {
    OrderedJson inner = jinja::parse_exactly(arguments.get_ref<const std::string&>());
    if (!inner.is_object() && !inner.is_string()) break;
    arguments = std::move(inner);
  }
  if (arguments.is_null()) return OrderedJson::object();
  if (!arguments.is_object()) {
    conversation.remarks.push_back({R"(A tool call's "arguments" are not an object)", R"(Write {"name": value}.)"});
  }
  return arguments;
}

OrderedJson read_call(const OrderedJson& entry, Conversation& conversation) {
  OrderedJson call = wrapped(entry);
  if (!call.contains("function") || !call["function"].contains("name")) {
    throw InputError("a tool call has no function name. Write it as {{\"function\": {{\"name\", \"arguments\"}}}}.");
  }
  OrderedJson& function = call["function"];
  for (const char* other : {"parameters", "args", "input"}) {
    if (!is_blank(function.value("arguments", OrderedJson())) || !function.contains(other)) continue;
    OrderedJson arguments = take(function, other);
    function["arguments"] = std::move(arguments);
  }
  function["arguments"] = read_arguments(function.value("arguments", OrderedJson()), conversation);
  remark_on_other_keys(function, {"name", "arguments", "id", "type", "index"}, "a tool call", conversation);
  remark_on_other_keys(call, {"function", "id", "call_id", "type", "index"}, "a tool call", conversation);
  return without_nulls(call);
}

}  // namespace

OrderedJson read_tools(const OrderedJson& given) {
  const OrderedJson list = unpacked(given, "the tools");
  if (list.empty()) return nullptr;
  if (!list.is_array()) throw InputError("the tools are not a list. Write them as [{{\"type\": \"function\", ...}}].");
  OrderedJson tools;
  for (const OrderedJson& tool : list) tools.push_back(wrapped(unpacked(tool, "a tool")));
  return tools;
}

void read_calls(OrderedJson& message, Conversation& conversation) {
  const OrderedJson older = take(message, "function_call");
  const OrderedJson newer = take(message, "tool_calls");
  OrderedJson given = unpacked(newer.empty() ? older : newer, "its tool calls");
  if (given.empty()) return;
  if (!given.is_array()) given = OrderedJson::array({given});
  for (const OrderedJson& call : given) {
    message["tool_calls"].push_back(read_call(unpacked(call, "a tool call"), conversation));
  }
}

void split_thought_from_calls(const std::string& said, OrderedJson& message) {
  constexpr std::string_view kOpen = "<tool_call>";
  constexpr std::string_view kClose = "</tool_call>";
  const size_t thought_end = trim(said).find_first_of("{[") == 0 ? std::string::npos : said.rfind("</think>");
  const size_t from = thought_end == std::string::npos ? 0 : thought_end;
  const size_t start = std::min(said.find_first_of("{[", from), said.find(kOpen, from));
  if (start == std::string::npos) {
    throw InputError(R"(a function_call turn holds no call. End it with {{"name": ..., "arguments": ...}}.)");
  }
  message["content"] = trim(std::string_view(said).substr(0, start));
  std::string_view rest = trim(std::string_view(said).substr(start));
  OrderedJson calls = OrderedJson::array();
  for (size_t end = 0; rest.starts_with(kOpen) && (end = rest.find(kClose)) != std::string_view::npos;) {
    calls.push_back(rest.substr(kOpen.size(), end - kOpen.size()));
    rest = trim(rest.substr(end + kClose.size()));
  }
  if (!calls.empty() && !rest.empty()) calls.push_back(rest);
  message["function_call"] = calls.empty() ? OrderedJson(rest) : calls;
}

}  // namespace finetune::chat
