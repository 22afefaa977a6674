#include "text/tool_calls.h"

#include "base/regex.h"
#include "base/strings.h"
#include "base/unicode.h"

namespace finetune {
namespace {

constexpr std::string_view kMistralTag = "[TOOL_CALLS]";
constexpr std::string_view kMistralArguments = "[ARGS]";
// Llama 3's, Mistral's and Granite's marks before an answer that is nothing but calls.
constexpr auto kBareCallTags = std::to_array<std::string_view>({"<|python_tag|>", kMistralTag, "<|tool_call|>"});
constexpr std::string_view kSpaces = " \t\r\n";

// Where JSON at the text's start has surely ended: at the first `end` that is outside its strings. A backslash outside
// a string is not JSON either, and stopping there keeps the search linear in a text of many broken calls.
size_t json_end(std::string_view text, char end) {
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (!in_string && (text[i] == end || text[i] == '\\')) return i;
    if (text[i] == '"') in_string = !in_string;
    if (text[i] == '\\') ++i;
  }
  return text.size();
}

// As dump_json, but an integer beyond 64 bits keeps its digits.
std::string json_of(const OrderedJson& value) {
  if (value.is_binary()) return {value.get_binary().begin(), value.get_binary().end()};
  if (!value.is_structured()) return dump_json(value);
  std::vector<std::string> members;
  for (const auto& [key, member] : value.items())
    members.push_back((value.is_object() ? dump_json(key) + ":" : "") + json_of(member));
  return value.is_object() ? "{" + join(members, ",") + "}" : "[" + join(members, ",") + "]";
}

// Some models write their arguments' JSON as a string.
std::string arguments_text(const OrderedJson& arguments) {
  return arguments.is_string() ? arguments.get<std::string>() : json_of(arguments);
}

std::optional<ToolCall> call_in(const std::optional<OrderedJson>& call) {
  if (!call) return std::nullopt;
  const char* key = call->contains("arguments") ? "arguments" : "parameters";
  if (!call->contains("name") || !call->at("name").is_string() || !call->contains(key)) return std::nullopt;
  return ToolCall{call->at("name"), arguments_text(call->at(key))};
}

std::optional<ToolCall> read_tool_call(std::string_view text) { return call_in(read_json_answer(text)); }

// Mistral and Granite write a list of calls. Later Mistral models write NAME[ARGS]{...}, and their tag before the next.
std::vector<ToolCall> read_listed_calls(std::string_view text) {
  std::vector<ToolCall> calls;
  if (const std::optional<OrderedJson> list = read_json_answer(text); list && list->is_array()) {
    for (const OrderedJson& item : *list) {
      const std::optional<ToolCall> call = call_in(item);
      if (!call) return {};
      calls.push_back(*call);
    }
    return calls;
  }
  while (!text.empty()) {
    const std::string_view call = text.substr(0, text.find(kMistralTag));
    const size_t name = call.find(kMistralArguments);
    const auto arguments =
        name < call.size() ? read_json_answer(call.substr(name + kMistralArguments.size())) : std::nullopt;
    if (!arguments) return {};
    calls.push_back({std::string(trim(call.substr(0, name))), arguments_text(*arguments)});
    text.remove_prefix(std::min(call.size() + kMistralTag.size(), text.size()));
  }
  return calls;
}

// Llama 3's answer is nothing but {"name", "parameters"}, or several with semicolons between them.
std::vector<ToolCall> read_bare_calls(std::string_view text) {
  text = trim(text);
  for (const std::string_view tag : kBareCallTags) {
    if (!text.starts_with(tag)) continue;
    text = trim(text.substr(tag.size()));
    if (!text.starts_with('{')) return read_listed_calls(text);
  }
  std::vector<ToolCall> calls;
  while (!text.empty()) {
    const size_t end = json_end(text, ';');
    const std::optional<ToolCall> call = read_tool_call(text.substr(0, end));
    if (!call) return {};
    calls.push_back(*call);
    text.remove_prefix(end);
    if (text.starts_with(';')) text = trim(text.substr(1));
  }
  return calls;
}

struct TaggedCall {
  ToolCall call;
  size_t begin;
  size_t end;
};

// Removes the text between `open` and `close` from the start of `rest`, with both tags.
std::optional<std::string_view> take_between(std::string_view& rest, std::string_view open, std::string_view close) {
  rest = trim(rest);
  const size_t end = rest.starts_with(open) ? rest.find(close, open.size()) : std::string_view::npos;
  if (end == std::string_view::npos) return std::nullopt;
  return Span{open.size(), end}.of(std::exchange(rest, rest.substr(end + close.size())));
}

// A text is written bare and any other value as JSON, so only the tool's schema tells "1" from 1.
OrderedJson read_parameter(std::string_view text, const std::string& function, const std::string& key,
                           const OrderedJson& tools) {
  if (text.starts_with('\n')) text.remove_prefix(1);
  if (text.ends_with('\n')) text.remove_suffix(1);
  using Pointer = OrderedJson::json_pointer;
  const Pointer name("/function/name");
  const Pointer type = Pointer("/function/parameters/properties") / key / "type";
  for (const OrderedJson& tool : tools) {
    if (tool.contains(name) && tool[name] == function && tool.contains(type) && tool[type] == "string") return text;
  }
  return read_json_answer(text).value_or(text);
}

// Qwen3.5 writes <function=NAME>, then <parameter=KEY>VALUE</parameter> for each argument, then </function>.
std::optional<ToolCall> read_function_call(std::string_view rest, const OrderedJson& tools) {
  const std::optional<std::string_view> name = take_between(rest, "<function=", ">");
  if (!name) return std::nullopt;
  OrderedJson arguments = OrderedJson::object();
  while (const std::optional<std::string_view> key = take_between(rest, "<parameter=", ">")) {
    const size_t end = rest.find("</parameter>");
    if (end == std::string_view::npos) return std::nullopt;
    arguments[std::string(*key)] = read_parameter(rest.substr(0, end), std::string(*name), std::string(*key), tools);
    rest.remove_prefix(rest.find('>', end) + 1);
  }
  if (rest != "</function>") return std::nullopt;
  return ToolCall{std::string(*name), json_of(arguments)};
}

// The call whose opening tag is at `begin`. The answer's end may stand for its closing tag.
std::optional<TaggedCall> read_tagged_call(std::string_view text, size_t begin, const OrderedJson& tools) {
  std::string_view rest = text.substr(begin + kCallOpen.size());
  const bool is_json = !trim(rest).starts_with('<');
  if (!is_json) rest = rest.substr(0, rest.find(kCallOpen));  // which keeps the search linear
  const size_t size = is_json ? json_end(rest, '<') : std::min(rest.find(kCallClose), rest.size());
  if (size < rest.size() && !rest.substr(size).starts_with(kCallClose)) return std::nullopt;
  const std::optional<ToolCall> call =
      is_json ? read_tool_call(rest.substr(0, size)) : read_function_call(rest.substr(0, size), tools);
  if (!call) return std::nullopt;
  return TaggedCall{*call, begin, begin + kCallOpen.size() + std::min(size + kCallClose.size(), rest.size())};
}

std::vector<TaggedCall> find_tagged_calls(std::string_view text, bool reasoning, const OrderedJson& tools) {
  std::vector<TaggedCall> calls;
  for (size_t at = 0; (at = text.find('<', at)) != std::string_view::npos;) {
    const std::string_view rest = text.substr(at);
    if (rest.starts_with(kReasoningOpen)) reasoning = true;
    // A closing tag with no opening one shows that the answer began with reasoning.
    if (rest.starts_with(kReasoningClose) && !std::exchange(reasoning, false)) calls.clear();
    const auto call = !reasoning && rest.starts_with(kCallOpen) ? read_tagged_call(text, at, tools) : std::nullopt;
    if (call) calls.push_back(*call);
    at = call ? call->end : at + 1;
  }
  return calls;
}

}  // namespace

// JSON's grammar allows half of a surrogate pair, as in "\ud83d", though no UTF-8 text can hold one.
std::optional<OrderedJson> read_json_answer(std::string_view text) try {
  static const Regex kEscapes =
      Regex::for_tokenizer(R"(\\u[dD][89abAB]\h\h\\u[dD][c-fC-F]\h\h|\\u[dD][89a-fA-F]\h\h|\\.)");
  constexpr std::string_view kReplacement = R"(\ufffd)";
  std::string whole = unicode::repaired(text);
  for (const Span escape : whole.find("\\u") < whole.size() ? kEscapes.find_all(whole) : std::vector<Span>()) {
    if (escape.end - escape.begin == kReplacement.size())
      whole.replace(escape.begin, kReplacement.size(), kReplacement);
  }
  return parse_ordered_json(whole, "an answer", /*long_integers=*/true);
} catch (const InputError&) {
  return std::nullopt;
}

ParsedAnswer parse_tool_calls(std::string_view text, bool starts_in_reasoning, const OrderedJson& tools) {
  ParsedAnswer parsed;
  if (!starts_in_reasoning) parsed.calls = read_bare_calls(text);
  if (!parsed.calls.empty()) return parsed;
  size_t copied = 0;
  for (const auto& [call, begin, end] : find_tagged_calls(text, starts_in_reasoning, tools)) {
    parsed.content += text.substr(copied, begin - copied);
    parsed.calls.push_back(call);
    copied = end;
  }
  parsed.content += text.substr(copied);
  if (!parsed.calls.empty()) parsed.content.erase(parsed.content.find_last_not_of(kSpaces) + 1);
  return parsed;
}

size_t ContentWatch::sure_bytes(std::string_view text) {
  for (; read_ < text.size(); ++read_) {
    const std::string_view rest = text.substr(read_);
    const auto may_open = [&](std::string_view tag) { return rest.starts_with(tag) || tag.starts_with(rest); };
    const bool may_be_bare_call = sure_ == 0 && (rest.starts_with('{') || std::ranges::any_of(kBareCallTags, may_open));
    if (!reasoning_ && (may_be_bare_call || may_open(kCallOpen))) break;
    if (const std::string_view tag = reasoning_ ? kReasoningClose : kReasoningOpen; may_open(tag)) {
      if (rest.size() < tag.size()) break;
      reasoning_ = !reasoning_;
    }
    if (kSpaces.find(rest.front()) == std::string_view::npos) sure_ = read_ + 1;
  }
  return sure_;
}

}  // namespace finetune
