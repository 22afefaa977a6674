#include "grammar/answer_format.h"

#include "base/regex.h"
#include "text/gemma_chat.h"
#include "text/harmony.h"
#include "text/tool_calls.h"

namespace finetune {
namespace {

// A node of a structural tag.
using Rule = OrderedJson;

// Enough for deep indentation. Without a limit, a model may write white space for ever.
constexpr int kMostSpaces = 24;

Rule literal_text(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }
Rule in_order(const std::vector<Rule>& rules) { return {{"type", "sequence"}, {"elements", rules}}; }
Rule any_of(const std::vector<Rule>& rules) { return {{"type", "or"}, {"elements", rules}}; }
Rule at_most_once(const Rule& rule) { return {{"type", "optional"}, {"content", rule}}; }
Rule any_number_of(const Rule& rule) { return {{"type", "star"}, {"content", rule}}; }
Rule json_value(const OrderedJson& schema) {
  return {{"type", "json_schema"}, {"json_schema", schema}, {"max_whitespace_cnt", kMostSpaces}};
}
// Gemma's texts have no escapes, and so may hold control characters.
Rule gemma_value(const OrderedJson& schema) {
  Rule rule = json_value(schema);
  rule.update({{"style", "gemma"}, {"excludes", Rule::array({kMarkerPrefix})}});
  return rule;
}

// Whether any of these keywords, or a property of the same name, occurs in the schema.
bool uses(const OrderedJson& schema, std::initializer_list<const char*> keywords) {
  const std::string text = dump_json(schema);
  return std::ranges::any_of(
      keywords, [&](const char* keyword) { return text.find(fmt::format("\"{}\":", keyword)) < text.size(); });
}

// Gemma's and Qwen3.5's calls have no escapes, so a key must be one word, and no constant may look like a tag.
bool needs_escapes(const OrderedJson& schema) {
  static const Regex kWord = Regex::for_tokenizer(R"(\A[A-Za-z_$][\w$.-]*\z)");
  if (schema.is_string()) return schema.get<std::string>().find('<') != std::string::npos;
  if (!schema.is_structured()) return false;
  for (const auto& [key, member] : schema.items())
    if ((schema.is_object() && kWord.find_all(key).empty()) || needs_escapes(member)) return true;
  return false;
}

// Qwen3.5's <parameter=KEY> tags, in which a text is written bare. Nothing where bare text cannot obey the schema.
std::optional<Rule> parameter_tags(const OrderedJson& schema) {
  if (!schema.contains("properties") || needs_escapes(schema) || uses(schema, {"$ref", "maxProperties"}))
    return std::nullopt;
  const auto required = schema.value("required", std::set<std::string>());
  std::vector<Rule> tags;
  for (const auto& [key, own] : schema["properties"].items()) {
    Rule value = json_value(own);
    if (own.is_object() && own.value("type", OrderedJson()) == "string") {
      std::vector<Rule> choices;
      for (const std::string& choice : own.value("enum", std::vector<std::string>()))
        choices.push_back(literal_text(choice));
      if (own.size() > (choices.empty() ? 1 : 2)) return std::nullopt;
      value = choices.empty()
                  ? Rule{{"type", "any_text"}, {"excludes", {"</parameter>", kCallOpen, kCallClose, kMarkerPrefix}}}
                  : any_of(choices);
    }
    const Rule tag = in_order({literal_text("<parameter=" + key + ">\n"), value, literal_text("\n</parameter>\n")});
    tags.push_back(required.contains(key) ? tag : at_most_once(tag));
  }
  tags.push_back(literal_text("</function>\n"));
  return in_order(tags);
}

class FormatWriter {
 public:
  explicit FormatWriter(const Prompter& prompter) : tokenizer_(prompter.tokenizer()), format_(prompter.call_format()) {}

  // Training may have put a space or a line's end around each answer.
  Rule json_answer(const OrderedJson& schema) const {
    if (format_ == CallFormat::Harmony)
      return in_order(
          {marker(harmony::kChannel), literal_text("final"), marker(harmony::kMessage), json_value(schema)});
    const Rule space = at_most_once(any_of({literal_text(" "), literal_text("\n")}));
    return in_order({space, json_value(schema), space});
  }

  Rule calls(const std::vector<AnswerFormat::Function>& functions, bool one_only) const {
    std::vector<Rule> choices;
    for (const auto& [name, parameters] : functions) choices.push_back(call(name, parameters));
    Rule one = any_of(choices);
    if (one_only || format_ == CallFormat::Harmony || format_ == CallFormat::BareJson) return one;
    return in_order({one, any_number_of(format_ == CallFormat::Gemma ? one : in_order({literal_text("\n"), one}))});
  }

 private:
  Rule marker(std::string_view text) const {
    const std::optional<int32_t> id = marker_id(text, tokenizer_);
    return id ? Rule{{"type", "token"}, {"token", *id}} : literal_text(text);
  }

  // Where the model's own syntax cannot express the schema, the call is JSON between tags.
  Rule call(const std::string& name, const OrderedJson& parameters) const {
    const auto as_json = [&](const char* key) {
      return in_order({literal_text(fmt::format(R"({{"name": {}, "{}": )", dump_json(name), key)),
                       json_value(parameters), literal_text("}")});
    };
    if (format_ == CallFormat::BareJson) return as_json("parameters");
    if (format_ == CallFormat::Harmony) {
      return in_order({literal_text(" to=functions." + name), marker(harmony::kChannel),
                       literal_text("commentary json"), marker(harmony::kMessage), json_value(parameters)});
    }
    if (format_ == CallFormat::Gemma && !needs_escapes(parameters) &&
        !uses(parameters, {"minLength", "maxLength", "pattern", "format", "propertyNames"})) {
      return in_order({marker(gemma_chat::kCallOpen), literal_text("call:" + name), gemma_value(parameters),
                       marker(gemma_chat::kCallClose)});
    }
    const std::optional<Rule> tags = format_ == CallFormat::FunctionTags ? parameter_tags(parameters) : std::nullopt;
    if (tags)
      return in_order({marker(kCallOpen), literal_text("\n<function=" + name + ">\n"), *tags, marker(kCallClose)});
    return in_order(
        {marker(kCallOpen), literal_text("\n"), as_json("arguments"), literal_text("\n"), marker(kCallClose)});
  }

  const Tokenizer& tokenizer_;
  CallFormat format_;
};

// Whether the template puts a block of reasoning even before an answer that has none.
bool always_reasons(const ChatTemplate& chat) try {
  const OrderedJson exchange = {{{"role", "user"}, {"content", "a"}}, {{"role", "assistant"}, {"content", "b"}}};
  return chat.render({exchange}).find(kReasoningClose) != std::string::npos;
} catch (const InputError&) {
  return false;
}

}  // namespace

std::string AnswerFormat::describe(const Prompter& prompter) const {
  const FormatWriter writer(prompter);
  std::vector<Rule> choices;
  if (schema) choices.push_back(writer.json_answer(*schema));
  if (!functions.empty()) choices.push_back(writer.calls(functions, one_call_only));
  return dump_json({{"type", "structural_tag"}, {"format", any_of(choices)}});
}

void skip_reasoning(std::span<TokenIds> prompts, const Prompter& prompter) {
  if (!prompter.recipe().config().prompt.chat) return;
  const Tokenizer& tokenizer = prompter.tokenizer();
  const bool reasons = always_reasons(prompter.recipe().chat_template());
  constexpr size_t kLastTokens = 16;
  for (TokenIds& prompt : prompts) {
    const std::string end = tokenizer.decode(std::span(prompt).last(std::min(prompt.size(), kLastTokens)), false);
    const bool open = trim(end).ends_with(kReasoningOpen);
    if (!open && (!reasons || trim(end).ends_with(kReasoningClose))) continue;
    while (open && trim(tokenizer.token_bytes(prompt.back()).bytes).empty()) prompt.pop_back();
    const std::string block = fmt::format("{}\n\n{}\n\n", open ? "" : kReasoningOpen, kReasoningClose);
    std::ranges::copy(tokenizer.encode(block, Tokenizer::Specials::Omit), std::back_inserter(prompt));
  }
}

}  // namespace finetune
