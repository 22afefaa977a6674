#include "text/chat/turn.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "text/chat/fields.h"
#include "text/chat/tool_calls.h"
#include "text/jinja/from_json.h"
#include "text/jinja/print.h"

namespace finetune::chat {
namespace {

std::optional<bool> truth_of(const OrderedJson& value) {
  const std::string word = value.is_string() ? ascii_lower(trim(value.get_ref<const std::string&>())) : "";
  if (value == true || value == 1 || word == "true" || word == "1") return true;
  if (value == false || value == 0 || word == "false" || word == "0") return false;
  return std::nullopt;
}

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

// Sets the role, and gives the speaker's own name. A role that we do not know may be one that the template does.
std::string read_role(OrderedJson& message) {
  const bool sharegpt = !message.contains("role");
  const OrderedJson from = take(message, "from");
  const OrderedJson speaker = sharegpt ? from : message["role"];
  if (!speaker.is_string()) throw InputError("it has neither a `role` nor a `from`. Name its speaker.");
  const auto& spelling = speaker.get_ref<const std::string&>();
  std::string name = ascii_lower(trim(spelling));
  if (const auto role = kRoles.find(name); role != kRoles.end()) {
    message["role"] = role->second;
  } else if (sharegpt) {
    throw InputError("the speaker {} is unknown. Use system, human, gpt, function_call or observation.",
                     quoted_name(spelling));
  }
  return name;
}

std::string type_of(const OrderedJson& part) {
  return part.contains("type") && part["type"].is_string() ? part["type"].get<std::string>() : "";
}

// Text parts become the content, and the others the message's reasoning and calls. Gives the pieces if any has a flag.
std::vector<Piece> read_parts(const OrderedJson& parts, OrderedJson& message, Conversation& conversation) {
  std::vector<Piece> pieces;
  bool flagged = false;
  for (const OrderedJson& given : parts) {
    OrderedJson part = given.is_object() ? without_nulls(given) : OrderedJson{{"text", given}};
    const std::string type = type_of(part);
    const bool reasons = type == "reasoning" || type == "thinking";
    OrderedJson value = take(part, "text");
    for (const char* key : {"value", "content", "thinking"}) {
      if (value.is_null() && (type == "text" || type == "tool_call" || reasons)) value = take(part, key);
    }
    if (type == "tool_call" || type == "tool_use") {
      if (!message["tool_calls"].is_array()) message["tool_calls"] = OrderedJson::array();
      message["tool_calls"].push_back(value.is_null() ? part : value);
      continue;
    }
    if (!value.is_string()) throw InputError("a part of its content is not text. Remove images and sound.");
    const std::optional<bool> learned = take_flags(part, conversation);
    flagged |= learned.has_value();
    remark_on_other_keys(part, {"type", "weight"}, "a part of the content", conversation);
    if (reasons) {
      OrderedJson& reasoning = message[kReasoningKeys[0]];
      reasoning = (reasoning.is_string() ? reasoning.get<std::string>() : "") + value.get<std::string>();
    } else {
      pieces.push_back({value.get<std::string>(), learned.value_or(true)});
    }
  }
  std::vector<std::string> texts(pieces.size());
  std::ranges::transform(pieces, texts.begin(), &Piece::text);
  message["content"] = join(texts, flagged ? "" : "\n");  // flagged parts cut one text, as in Axolotl
  return flagged ? pieces : std::vector<Piece>();
}

std::vector<Piece> read_content(OrderedJson& message, Conversation& conversation) {
  const bool result = message["role"] == "tool";  // which may be any JSON
  const OrderedJson content = take(message, "content");
  if (content.is_array() && (!result || (!content.empty() && type_of(content[0]) == "text"))) {
    return read_parts(content, message, conversation);
  }
  const bool stays = content.is_null() || content.is_string() || (result && content.is_structured());
  message["content"] =
      stays ? content : OrderedJson(jinja::to_json(jinja::from_json(content), {{}, ",", ":", false, false}));
  return take_ranges(message);
}

void read_reasoning(OrderedJson& message) {
  for (const char* key : kReasoningKeys) {
    if (!message.contains(key) || !message[key].is_string() || is_blank(message[key])) continue;
    message[kReasoningKeys[0]] = OrderedJson(message[key]);
    return;
  }
}

}  // namespace

std::optional<bool> take_flags(OrderedJson& object, Conversation& conversation) {
  std::optional<bool> learned;
  if (object.contains("weight")) {
    const std::optional<bool> weight = truth_of(object["weight"]);
    if (!weight) {
      throw InputError("its weight is {}. Use 1 to learn the turn, or 0 not to.", dump_json(object["weight"]));
    }
    if (!*weight) learned = false;  // 1 is the default, which some tools write on every turn
  }
  for (const std::string key : {"train", "training", "loss", "loss_weight", "loss_mask", "masked"}) {
    const OrderedJson value = take(object, key);
    const std::optional<bool> truth = truth_of(value);
    if (!truth && !is_blank(value)) {
      conversation.remarks.push_back(
          {fmt::format("The key {} is neither true nor false, so it is not read", quoted_name(key)),
           "Use true or 1, and false or 0: turns cannot be weighted."});
    }
    if (!truth || (key == "masked" && !*truth)) continue;
    learned = learned.value_or(true) && key != "masked" && *truth;
  }
  return learned;
}

std::vector<Piece> take_ranges(OrderedJson& message) {
  OrderedJson ranges = take(message, "train_detail");
  if (ranges.empty()) ranges = take(message, "training_detail");
  if (ranges.empty() || !message["content"].is_string()) return {};
  std::string_view rest = message["content"].get_ref<const std::string&>();
  const size_t length = unicode::length(rest);
  std::vector<int> changes(length + 1);  // in how many learned ranges a character is, less the one before
  for (const OrderedJson& range : ranges) {
    const auto get = [&](const char* key) { return range.contains(key) ? range[key] : OrderedJson(); };
    const OrderedJson first = get("begin_offset");
    const OrderedJson last = get("end_offset");  // included
    const std::optional<bool> learned = truth_of(get(range.contains("train") ? "train" : "training"));
    if (!first.is_number_unsigned() || !last.is_number_unsigned() || !learned) {
      throw InputError(
          R"(its train_detail is malformed. Write [{{"begin_offset": 0, "end_offset": 8, "train": true}}].)");
    }
    if (!*learned || last < first || first >= length) continue;
    ++changes[first.get<size_t>()];
    --changes[std::min(last.get<size_t>(), length - 1) + 1];
  }
  std::vector<Piece> pieces;
  int covering = 0;
  for (size_t character = 0; character < length; ++character) {
    covering += changes[character];
    if (pieces.empty() || pieces.back().learned != (covering > 0)) pieces.push_back({"", covering > 0});
    const size_t bytes = unicode::first(rest).size;
    pieces.back().text += rest.substr(0, bytes);
    rest.remove_prefix(bytes);
  }
  return pieces;
}

bool is_turn(const OrderedJson& value) {
  const char* key = value.contains("role") ? "role" : "from";
  return value.contains(key) && value[key].is_string() &&
         kRoles.contains(ascii_lower(trim(value[key].get_ref<const std::string&>()))) &&
         (value.contains("content") || value.contains("value") || value.contains("tool_calls"));
}

void add_turn(const OrderedJson& turn, Conversation& conversation) {
  if (!turn.is_object()) throw InputError("it is not an object. Write it as {{\"role\": ..., \"content\": ...}}.");
  OrderedJson message = without_nulls(turn);
  const std::string speaker = read_role(message);
  const OrderedJson said = take(message, message.contains("content") ? "content" : "value");
  if (speaker == "function_call" && said.is_string()) {
    split_thought_from_calls(said.get<std::string>(), message);
  } else {
    message[speaker == "function_call" ? "function_call" : "content"] = said;
  }
  const std::optional<bool> learned = take_flags(message, conversation);
  std::vector<Piece> pieces = read_content(message, conversation);
  read_calls(message, conversation);
  read_reasoning(message);
  if (message["content"].is_null()) {
    if (!message.contains("tool_calls")) throw InputError("it has no content. Give it some, or remove it.");
    message["content"] = "";
  }

  if (learned == false) message["weight"] = 0;
  if (!pieces.empty()) conversation.pieces[conversation.messages.size()] = std::move(pieces);
  if (learned == true && message["role"] != "assistant") {
    conversation.remarks.push_back(
        {fmt::format("A {} turn is marked to be learned", quoted_name(message["role"].get<std::string>())),
         "Only the assistant's are. To learn others, give the rows as input_ids and labels."});
  }
  conversation.messages.push_back(std::move(message));
}

}  // namespace finetune::chat
