// Brings the forms that conversations are stored in to the one that templates expect.

#include <map>

#include "base/error.h"
#include "base/strings.h"
#include "text/chat.h"

namespace finetune {
namespace {

const std::map<std::string, std::string_view> kRoles = {
    {"system", "system"},
    {"developer", "system"},
    {"user", "user"},
    {"human", "user"},
    {"assistant", "assistant"},
    {"gpt", "assistant"},
    {"chatgpt", "assistant"},
    {"model", "assistant"},
    {"bard", "assistant"},
    {"bing", "assistant"},
    {"tool", "tool"},
    {"function", "tool"},
    {"observation", "tool"},
    {"function_response", "tool"},
    {"function_call", "assistant"},
};

// A string stands for the JSON that it holds.
OrderedJson unpacked(const OrderedJson& value, std::string_view what) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  if (trim(text).empty()) return nullptr;
  parse_json(text, what);  // for its limits and its messages
  return OrderedJson::parse(text);
}

// Parquet and Arrow fill the keys that only other rows have with null.
OrderedJson without_nulls(const OrderedJson& object) {
  OrderedJson kept = OrderedJson::object();
  for (const auto& [key, value] : object.get_ref<const OrderedJson::object_t&>()) {
    if (!value.is_null()) kept[key] = value;
  }
  return kept;
}

// {"type": "function", "function": {...}}, which older data gives without the wrapping.
OrderedJson wrapped(const OrderedJson& entry) {
  if (entry.contains("function") || !entry.contains("name")) return entry;
  return {{"type", "function"}, {"function", entry}};
}

// OpenAI writes the arguments as a string of JSON, which a template would quote a second time.
OrderedJson read_call(const OrderedJson& entry) {
  OrderedJson call = wrapped(entry);
  if (!call.contains("function") || !call["function"].contains("name")) {
    throw InputError("a tool call has no function name. Write it as {{\"function\": {{\"name\", \"arguments\"}}}}.");
  }
  OrderedJson& arguments = call["function"]["arguments"];
  arguments = unpacked(arguments, "a tool call's arguments");
  if (arguments.is_null()) arguments = OrderedJson::object();
  return without_nulls(call);
}

void read_calls(OrderedJson& message) {
  OrderedJson given = message.value("tool_calls", OrderedJson());
  if (given.empty()) given = message.value("function_call", OrderedJson());
  given = unpacked(given, "its tool calls");
  message.erase("function_call");
  message.erase("tool_calls");
  if (given.empty()) return;
  if (!given.is_array()) given = OrderedJson::array({given});
  for (const OrderedJson& call : given) message["tool_calls"].push_back(read_call(call));
}

std::string join_parts(const OrderedJson& parts) {
  std::vector<std::string> texts;
  for (const OrderedJson& part : parts) {
    const OrderedJson& text = part.contains("text") ? part["text"] : part;
    if (!text.is_string()) throw InputError("a part of its content is not text. Remove images and sound.");
    texts.push_back(text.get<std::string>());
  }
  return join(texts, "\n");
}

void read_content(OrderedJson& message) {
  const bool calls = message.contains("tool_calls");
  const bool result = message["role"] == "tool";  // which may be any JSON
  OrderedJson& content = message["content"];
  const auto is_text_part = [](const OrderedJson& part) { return part.contains("type") && part["type"] == "text"; };
  if (content.is_null()) {
    if (!calls) throw InputError("it has no content. Give it some, or remove it.");
    content = "";
  } else if (content.is_array() && (!result || (!content.empty() && is_text_part(content[0])))) {
    content = join_parts(content);
  } else if (!content.is_string() && !(result && content.is_structured())) {
    content = dump_json(content);
  }
}

OrderedJson read_message(const OrderedJson& turn) {
  if (!turn.is_object()) throw InputError("it is not an object. Write it as {{\"role\": ..., \"content\": ...}}.");
  OrderedJson message = without_nulls(turn);
  const bool sharegpt = !message.contains("role");
  const OrderedJson speaker = message.value(sharegpt ? "from" : "role", OrderedJson());
  if (!speaker.is_string()) throw InputError("it has neither a `role` nor a `from`. Name its speaker.");
  const std::string name = ascii_lower(speaker.get<std::string>());
  if (const auto role = kRoles.find(name); role != kRoles.end()) {
    message["role"] = role->second;
  } else if (sharegpt) {
    throw InputError("the speaker {} is unknown. Use system, human, gpt, function_call or observation.",
                     dump_json(speaker));
  }
  const OrderedJson said = message.value(message.contains("content") ? "content" : "value", OrderedJson());
  for (const char* key : {"from", "value", "content"}) message.erase(key);
  message[name == "function_call" ? "function_call" : "content"] = said;
  if (const OrderedJson weight = message.value("weight", OrderedJson(1)); weight != 0 && weight != 1) {
    throw InputError("its weight is {}. Use 1 to learn the turn, or 0 not to.", dump_json(weight));
  }
  read_calls(message);
  read_content(message);
  return message;
}

OrderedJson read_tools(const OrderedJson& given) {
  const OrderedJson list = unpacked(given, "the tools");
  if (list.empty()) return nullptr;
  if (!list.is_array()) throw InputError("the tools are not a list. Write them as [{{\"type\": \"function\", ...}}].");
  OrderedJson tools;
  for (const OrderedJson& tool : list) tools.push_back(wrapped(unpacked(tool, "a tool")));
  return tools;
}

}  // namespace

Conversation read_conversation(const OrderedJson& turns, const OrderedJson& tools) {
  const OrderedJson list = unpacked(turns, "the conversation");
  if (!list.is_array() || list.empty()) {
    throw InputError("the conversation is not a list of turns. Write it as [{{\"role\": ..., \"content\": ...}}].");
  }
  Conversation conversation{OrderedJson::array(), read_tools(tools)};
  for (const OrderedJson& turn : list) {
    try {
      conversation.messages.push_back(read_message(turn));
    } catch (const InputError& error) {
      throw InputError("turn {}: {}", conversation.messages.size() + 1, error.what());
    }
  }
  return conversation;
}

}  // namespace finetune
