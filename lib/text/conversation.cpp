#include "text/conversation.h"

#include <algorithm>

#include "base/unicode.h"
#include "text/jinja/value.h"

// Reads turns and tools from the layouts of OpenAI, ShareGPT, Axolotl and others, and brings them into OpenAI's form.
namespace finetune {
namespace {

using chat::is_blank;
using chat::kReasoningKeys;
using chat::quoted_name;

// Parses a string as JSON, and returns any other value unchanged. `what` is for messages.
OrderedJson unpacked(const OrderedJson& value, std::string_view what) {
  if (!value.is_string()) return value;
  if (is_blank(value)) return nullptr;
  const auto& text = value.get_ref<const std::string&>();
  OrderedJson parsed = jinja::parse_exactly(text);
  if (parsed.is_discarded()) parse_json(text, what);  // throws, with the cause
  return parsed;
}

// Parquet and Arrow give null for the keys that only other rows have.
OrderedJson without_nulls(const OrderedJson& object) {
  OrderedJson::object_t kept;
  for (const auto& member : object.get_ref<const OrderedJson::object_t&>()) {
    if (!member.second.is_null()) kept.push_back(member);
  }
  return kept;
}

// Removes the key, and returns its value or null.
OrderedJson take(OrderedJson& object, const std::string& key) {
  if (!object.contains(key)) return nullptr;
  OrderedJson value = std::move(object[key]);
  object.erase(key);
  return value;
}

// `owner` names the object for the user: "a tool call".
void remark_on_other_keys(const OrderedJson& object, std::initializer_list<std::string_view> known,
                          std::string_view owner, Conversation& conversation) {
  for (const auto& [key, value] : object.get_ref<const OrderedJson::object_t&>()) {
    if (is_blank(value) || std::ranges::count(known, key) > 0) continue;
    conversation.remarks.push_back({fmt::format("Nothing reads the key {} of {}", quoted_name(key), owner),
                                    "Rename it as docs/conversations.md says, or remove it."});
  }
}

// {"type": "function", "function": {...}}. Older data gives only the inner object.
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
  if (!arguments.is_object())
    conversation.remarks.push_back({R"(A tool call's "arguments" are not an object)", R"(Write {"name": value}.)"});
  return arguments;
}

OrderedJson read_call(const OrderedJson& entry, Conversation& conversation) {
  OrderedJson call = wrapped(entry);
  if (!call.contains("function") || !call["function"].contains("name"))
    throw InputError("a tool call has no function name. Write it as {{\"function\": {{\"name\", \"arguments\"}}}}.");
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

// Gives the message `tool_calls` in OpenAI's form, with objects as arguments, if the message has calls in any form.
void read_calls(OrderedJson& message, Conversation& conversation) {
  const OrderedJson older = take(message, "function_call");
  const OrderedJson newer = take(message, "tool_calls");
  OrderedJson given = unpacked(newer.empty() ? older : newer, "the tool calls");
  if (given.empty()) return;
  if (!given.is_array()) given = OrderedJson::array({given});
  for (const OrderedJson& call : given)
    message["tool_calls"].push_back(read_call(unpacked(call, "a tool call"), conversation));
}

// The text of a `function_call` speaker may start with a thought, which becomes the message's content.
void split_thought_from_calls(const std::string& said, OrderedJson& message) {
  constexpr std::string_view kOpen = "<tool_call>";
  constexpr std::string_view kClose = "</tool_call>";
  const size_t thought_end = trim(said).find_first_of("{[") == 0 ? std::string::npos : said.rfind("</think>");
  const size_t from = thought_end == std::string::npos ? 0 : thought_end;
  const size_t start = std::min(said.find_first_of("{[", from), said.find(kOpen, from));
  if (start == std::string::npos)
    throw InputError(R"(a function_call turn holds no call. End it with {{"name": ..., "arguments": ...}}.)");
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

std::optional<bool> truth_of(const OrderedJson& value) {
  const std::string word = value.is_string() ? ascii_lower(trim(value.get_ref<const std::string&>())) : "";
  if (value == true || value == 1 || word == "true" || word == "1") return true;
  if (value == false || value == 0 || word == "false" || word == "0") return false;
  return std::nullopt;
}

// Removes the flags that say whether a turn, or a part of its content, is learned. `weight` stays in the object.
std::optional<bool> take_flags(OrderedJson& object, Conversation& conversation) {
  std::optional<bool> learned;
  if (object.contains("weight")) {
    const std::optional<bool> weight = truth_of(object["weight"]);
    if (!weight)
      throw InputError("the weight is {}. Use 1 to learn the turn, or 0 not to.", dump_json(object["weight"]));
    if (!*weight) learned = false;  // 1 is the default, which some tools write on every turn
  }
  for (const std::string key : {"train", "training", "loss", "loss_weight", "loss_mask", "masked"}) {
    const OrderedJson value = take(object, key);
    const std::optional<bool> truth = truth_of(value);
    if (!truth && !is_blank(value)) {
      conversation.remarks.push_back(
          {fmt::format("The key {} is neither true nor false, and is ignored", quoted_name(key)),
           "Use true or 1, and false or 0: turns cannot be weighted."});
    }
    if (!truth || (key == "masked" && !*truth)) continue;
    learned = learned.value_or(true) && key != "masked" && *truth;
  }
  return learned;
}

// Removes Axolotl's character ranges from the message, and cuts the content at those ranges. Empty without ranges.
std::vector<Piece> take_ranges(OrderedJson& message) {
  OrderedJson ranges = take(message, "train_detail");
  if (ranges.empty()) ranges = take(message, "training_detail");
  if (ranges.empty() || !message["content"].is_string()) return {};
  std::string_view rest = message["content"].get_ref<const std::string&>();
  const size_t length = unicode::length(rest);
  std::vector<int> changes(length + 1);  // per character: learned ranges that start, minus ranges that have ended
  for (const OrderedJson& range : ranges) {
    const auto get = [&](const char* key) { return range.contains(key) ? range[key] : OrderedJson(); };
    const OrderedJson first = get("begin_offset");
    const OrderedJson last = get("end_offset");  // included
    const std::optional<bool> learned = truth_of(get(range.contains("train") ? "train" : "training"));
    if (!first.is_number_unsigned() || !last.is_number_unsigned() || !learned)
      throw InputError(R"(train_detail is malformed. Write [{{"begin_offset": 0, "end_offset": 8, "train": true}}].)");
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

// OpenAI's role for a speaker's name, or null.
const char* role_of(std::string_view speaker) {
  const std::string name = ascii_lower(trim(speaker));
  const auto among = [&](std::initializer_list<std::string_view> names) { return std::ranges::count(names, name) > 0; };
  if (among({"system", "developer"})) return "system";
  if (among({"user", "human"})) return "user";
  if (among({"assistant", "gpt", "chatgpt", "model", "bard", "bing", "function_call"})) return "assistant";
  return among({"tool", "function", "observation", "function_response"}) ? "tool" : nullptr;
}

// Sets the role, and returns the speaker's name in the data. An unknown role is kept, since the template may know it.
std::string read_role(OrderedJson& message) {
  const bool sharegpt = !message.contains("role");
  const OrderedJson from = take(message, "from");
  const OrderedJson speaker = sharegpt ? from : message["role"];
  if (!speaker.is_string()) throw InputError("the turn has neither a `role` nor a `from`. Name its speaker.");
  const auto& spelling = speaker.get_ref<const std::string&>();
  if (const char* role = role_of(spelling)) {
    message["role"] = role;
  } else if (sharegpt) {
    throw InputError("the speaker {} is unknown. Use system, human, gpt, function_call or observation.",
                     quoted_name(spelling));
  }
  return ascii_lower(trim(spelling));
}

std::string type_of(const OrderedJson& part) {
  return part.contains("type") && part["type"].is_string() ? part["type"].get<std::string>() : "";
}

// Null for a part whose picture is the next in the row's column. OpenAI's `detail` and TRL's `index` change nothing.
OrderedJson picture_source(const OrderedJson& part, Conversation& conversation) {
  remark_on_other_keys(part, {"type", "image", "image_url", "url", "path", "value", "base64", "detail", "index"},
                       "a picture", conversation);
  if (part.contains("base64") && part["base64"].is_string()) {
    const std::string text = part["base64"];
    return text.starts_with("data:") ? text : "data:;base64," + text;
  }
  for (const char* key : {"image", "image_url", "url", "path", "value"}) {
    if (part.contains(key) && !is_blank(part[key])) return part[key];
  }
  return nullptr;
}

bool is_reasoning(std::string_view type) { return type == "reasoning" || type == "thinking"; }

// Removes and returns what the part says, which each tool keeps under a key of its own.
OrderedJson take_value(OrderedJson& part, std::string_view type) {
  OrderedJson value = take(part, "text");
  if (type != "text" && type != "tool_call" && !is_reasoning(type)) return value;
  for (const char* key : {"value", "content", "thinking"}) {
    if (value.is_null()) value = take(part, key);
  }
  return value;
}

// Whether an element of a tool's result is a part of content. The result may be any JSON, as is a search's
// [{"title": ..., "image": ...}] or [{"type": "image", "url": ...}].
bool is_part_of_result(const OrderedJson& element) {
  const std::string type = type_of(element);
  if (type != "image") return type == "text" || type == "image_url" || type == "input_image";
  OrderedJson others = without_nulls(element);
  for (const char* key : {"type", "image", "index"}) others.erase(key);
  return others.empty();
}

// Sorts the parts into content, reasoning and tool calls. Returns the content's pieces if any part has a flag.
std::vector<Piece> read_parts(const OrderedJson& parts, OrderedJson& message, Conversation& conversation) {
  std::vector<Piece> pieces;
  std::vector<std::string> texts;
  bool flagged = false;
  for (const OrderedJson& given : parts) {
    OrderedJson part = given.is_object() ? without_nulls(given) : OrderedJson{{"text", given}};
    const std::string type = type_of(part);
    if (is_picture_part(part)) {
      conversation.pictures.push_back(picture_source(part, conversation));
      texts.emplace_back(kPicturePart);
      continue;
    }
    const OrderedJson value = take_value(part, type);
    if (type == "tool_call" || type == "tool_use") {
      if (!message["tool_calls"].is_array()) message["tool_calls"] = OrderedJson::array();
      message["tool_calls"].push_back(value.is_null() ? part : value);
      continue;
    }
    if (!value.is_string())
      throw InputError("a part of the content is neither text nor a picture. Remove video and sound.");
    const std::optional<bool> learned = take_flags(part, conversation);
    flagged |= learned.has_value();
    remark_on_other_keys(part, {"type", "weight"}, "a part of the content", conversation);
    if (is_reasoning(type)) {
      OrderedJson& reasoning = message[kReasoningKeys[0]];
      reasoning = (reasoning.is_string() ? reasoning.get<std::string>() : "") + value.get<std::string>();
    } else {
      pieces.push_back({texts.emplace_back(value.get<std::string>()), learned.value_or(true)});
    }
  }
  const std::string_view between = flagged ? "" : "\n";  // flagged parts are slices of one text, as in Axolotl
  message["content"] = join(texts, std::ranges::count(texts, kPicturePart) > 0 ? kPartEnd : between);
  return flagged ? pieces : std::vector<Piece>();
}

std::vector<Piece> read_content(OrderedJson& message, Conversation& conversation) {
  const bool result = message["role"] == "tool";  // a tool's result may be any JSON
  const bool has_parts = message.contains("content") && holds_parts(message);
  const OrderedJson content = take(message, "content");
  if (has_parts) return read_parts(content, message, conversation);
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

// A list of tools, or null.
OrderedJson read_tools(const OrderedJson& given) {
  const OrderedJson list = unpacked(given, "the tools");
  if (list.empty()) return nullptr;
  if (!list.is_array()) throw InputError("the tools are not a list. Write them as [{{\"type\": \"function\", ...}}].");
  OrderedJson tools;
  for (const OrderedJson& tool : list) tools.push_back(wrapped(unpacked(tool, "a tool")));
  return tools;
}

// Whether the value is a turn by a known speaker, and not some other object with a `role`.
bool is_turn(const OrderedJson& value) {
  const char* key = value.contains("role") ? "role" : "from";
  return value.contains(key) && value[key].is_string() &&
         role_of(value[key].get_ref<const std::string&>()) != nullptr &&
         (value.contains("content") || value.contains("value") || value.contains("tool_calls"));
}

void add_turn(const OrderedJson& turn, Conversation& conversation) {
  if (!turn.is_object())
    throw InputError("the turn is not an object. Write it as {{\"role\": ..., \"content\": ...}}.");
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
    if (!message.contains("tool_calls")) throw InputError("the turn has no content. Give it some, or remove it.");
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

OrderedJson turn_of(const char* role, const OrderedJson& content) { return {{"role", role}, {"content", content}}; }

OrderedJson list_of_turns(const OrderedJson& cell) {
  OrderedJson list = unpacked(cell, "the conversation");
  if (list.is_array() && !list.empty()) return list;
  throw InputError("the conversation is not a list of turns. Write it as [{{\"role\": ..., \"content\": ...}}].");
}

// A prompt or a completion: a list of turns, a single turn, or plain text by `role`.
OrderedJson turns_or_text(const OrderedJson& cell, const char* role) {
  if (cell.is_array() || (cell.is_string() && holds_turns(cell.get_ref<const std::string&>())))
    return list_of_turns(cell);
  return OrderedJson::array({cell.contains("role") || cell.contains("from") ? cell : turn_of(role, cell)});
}

OrderedJson turns_of_history(const OrderedJson& cell) {
  OrderedJson turns = OrderedJson::array();
  for (const OrderedJson& entry : unpacked(cell, "the history")) {
    if (entry.is_array() && entry.size() == 2) {
      turns.push_back(turn_of("user", entry[0]));
      turns.push_back(turn_of("assistant", entry[1]));
    } else {
      turns.push_back(entry);
    }
  }
  return turns;
}

void add_turns(const OrderedJson& turns, Conversation& conversation) {
  for (const OrderedJson& turn : turns) {
    try {
      add_turn(turn, conversation);
    } catch (const InputError& error) {
      throw InputError("turn {}: {}", conversation.messages.size() + 1, error.what());
    }
  }
}

// The conversation's own system turn takes precedence over the column, as in LLaMA-Factory.
void add_system(const OrderedJson& system, Conversation& conversation) {
  Conversation alone;
  add_turn(turn_of("system", system), alone);
  OrderedJson& messages = conversation.messages;
  if (messages[0]["role"] == "system") {
    if (messages[0]["content"] == alone.messages[0]["content"]) return;
    conversation.remarks.push_back(
        {R"(The column "system" is not used beside a system turn)", "Keep only one.", false});
    return;
  }
  messages.insert(messages.begin(), alone.messages[0]);
  for (auto& [turn, pieces] : std::exchange(conversation.pieces, {})) conversation.pieces[turn + 1] = std::move(pieces);
}

// Calls body(content) for each turn that has text.
void for_contents(Conversation& conversation, const std::function<void(std::string&, const OrderedJson&)>& body) {
  for (OrderedJson& turn : conversation.messages) {
    if (turn["content"].is_string()) body(turn["content"].get_ref<std::string&>(), turn["role"]);
  }
}

// Gives the column's pictures to the parts that have no source. Without any parts, the pictures go to LLaMA-Factory's
// <image> marks; and without those, before the user's first turn, as in TRL.
void place_pictures(const OrderedJson& column, Conversation& conversation) {
  std::vector<OrderedJson>& pictures = conversation.pictures;
  if (pictures.empty() && !column.is_null()) {
    for_contents(conversation, [&](std::string& content, const OrderedJson& role) {
      if (role == "assistant") return;
      pictures.resize(pictures.size() + count_marks(content, kImageMark));
      replace_all(content, kImageMark, kPicturePart);
    });
    for_contents(conversation, [&](std::string& content, const OrderedJson& role) {
      if (role != "user" || !pictures.empty()) return;
      pictures.resize(column.size());
      content.insert(0, join(std::vector(column.size(), std::string(kPicturePart)), ""));
    });
  }
  const auto open = static_cast<size_t>(std::ranges::count(pictures, nullptr));
  if (open != column.size()) refuse_picture_count(column.size(), open);
  for (size_t next = 0; OrderedJson & picture : pictures) {
    if (picture.is_null()) picture = column[next++];
  }
  for_contents(conversation, [&](const std::string& content, const OrderedJson& role) {
    if (role == "assistant" && !pictures.empty() && count_marks(content, kPicturePart) > 0)
      throw InputError("an assistant's turn has a picture, which the model cannot write. Move it to a user's turn.");
  });
}

}  // namespace

Conversation read_conversation(const ChatCells& cells) {
  Conversation conversation{.tools = read_tools(cells.tools)};
  if (cells.is_prompt) {
    add_turns(turns_of_history(cells.history), conversation);
    const size_t first = conversation.messages.size();
    add_turns(turns_or_text(cells.turns, "user"), conversation);
    for (size_t turn = first; turn < conversation.messages.size(); ++turn) conversation.messages[turn]["weight"] = 0;
    if (!cells.completion.is_null()) add_turns(turns_or_text(cells.completion, "assistant"), conversation);
  } else {
    add_turns(list_of_turns(cells.turns), conversation);
  }
  if (!is_blank(cells.system)) add_system(cells.system, conversation);

  if (cells.images) place_pictures(*cells.images, conversation);
  if (const OrderedJson variables = unpacked(cells.variables, "chat_template_kwargs"); !variables.empty()) {
    if (!variables.is_object())
      throw InputError(R"(chat_template_kwargs is not an object. Write it as {{"enable_thinking": false}}.)");
    conversation.variables = without_nulls(variables);
  }
  return conversation;
}

bool is_picture_part(const OrderedJson& part) {
  const std::string type = type_of(part);
  return type == "image" || type == "image_url" || type == "input_image" ||
         (type.empty() && part.contains("image") && !part["image"].is_null());
}

bool holds_parts(const OrderedJson& turn) {
  const OrderedJson& content = turn["content"];
  if (!content.is_array()) return false;
  const OrderedJson speaker = turn.value("role", turn.value("from", OrderedJson()));
  const char* role = speaker.is_string() ? role_of(speaker.get_ref<const std::string&>()) : nullptr;
  const bool of_tool = role != nullptr && role == std::string_view("tool");
  return !of_tool || (!content.empty() && is_part_of_result(content[0]));
}

OrderedJson turns_in(std::string_view text) {
  text = trim(text);
  const bool names_speaker =
      text.find("\"role\"") != std::string_view::npos || text.find("\"from\"") != std::string_view::npos;
  if (!(text.starts_with('[') || text.starts_with('{')) || !names_speaker) return nullptr;
  OrderedJson list = jinja::parse_exactly(text);
  if (list.is_object()) list = OrderedJson::array({list});
  return list.is_array() && std::any_of(list.begin(), list.end(), is_turn) ? list : OrderedJson();
}

bool holds_turns(std::string_view text) {
  if (!trim(text).starts_with('[')) return false;
  const OrderedJson list = jinja::parse_exactly(text);
  return list.is_array() && !list.empty() && std::all_of(list.begin(), list.end(), [](const OrderedJson& turn) {
           return turn.contains("role") || (turn.contains("from") && turn.contains("value"));
         });
}

}  // namespace finetune
