// OpenAI's response_format and tool_choice.

#include "grammar/answer_format.h"
#include "grammar/schema.h"
#include "serve/answers.h"

namespace finetune {
namespace {

constexpr size_t kMostForcedFunctions = 128;

[[noreturn]] void refuse_format(const char* parameter, const std::string& problem) {
  throw Refusal(400, fmt::format("`{}`: {}", parameter, problem), parameter);
}

std::optional<OrderedJson> read_response_schema(const OrderedJson& format) try {
  const OrderedJson type = at_key(format, "type");
  if (format.is_null() || type == "text") return std::nullopt;
  if (type == "json_object" && !format.contains("schema")) return enforceable_schema({{"type", "object"}});
  const OrderedJson schema = at_key(format, "json_schema.schema");
  if (type == "json_schema" && !schema.is_null()) return enforceable_schema(schema);
  refuse_format(
      "response_format",
      R"(write {"type": "json_object"}, or {"type": "json_schema", "json_schema": {"name": NAME, "schema": SCHEMA}}.)");
} catch (const SchemaError& error) {
  refuse_format("response_format", error.what());
}

// The name must be safe inside every format's markup.
AnswerFormat::Function read_function(const OrderedJson& tool) {
  const OrderedJson given = at_key(tool, "function.name");
  const std::string name = given.is_string() ? given.get<std::string>() : "";
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.';
  };
  if (name.empty() || !std::ranges::all_of(name, is_plain))
    refuse_format(
        "tools",
        "a call can be forced only if each tool has a `function` whose `name` is letters, digits, _, - and . alone.");
  OrderedJson parameters = at_key(tool, "function.parameters");
  if (parameters.empty()) parameters = {{"properties", OrderedJson::object()}};
  try {
    return {name, enforceable_schema(parameters)};
  } catch (const SchemaError& error) {
    refuse_format("tools", fmt::format("in the parameters of {}, {}", utf8_prefix(name, 100), error.what()));
  }
}

}  // namespace

// With a response_format and tools that it may call, the model writes either calls or the JSON.
Grammar hold_to_format(OpenAiRequest& request, const OrderedJson& response_format, const OrderedJson& tool_choice) {
  AnswerFormat format{read_response_schema(response_format)};
  const OrderedJson named = at_key(tool_choice, "function.name");
  const bool forced = named.is_string() || tool_choice == "required";
  if (!forced && !tool_choice.is_null() && tool_choice != "auto" && tool_choice != "none") {
    refuse_format("tool_choice", R"(write auto, none, required, or {"type": "function", "function": {"name": NAME}}.)");
  }
  if (!forced && !format.schema) return nullptr;
  const char* parameter = forced ? "tool_choice" : "response_format";
  if (request.model->kind() != ServedModel::Kind::Generator)
    refuse_format(parameter, "a classifier answers only with its labels. Leave the parameter out.");
  if (!request.text_rules.stop_strings.empty())
    refuse_format("stop", fmt::format("a stop string would cut short what `{}` asks for. Leave one out.", parameter));

  if (request.tools.size() > kMostForcedFunctions)
    refuse_format("tools", fmt::format("beside `{}`, there may be {} at most.", parameter, kMostForcedFunctions));
  for (const OrderedJson& tool : request.tools) {
    if (!named.is_string() || at_key(tool, "function.name") == named) format.functions.push_back(read_function(tool));
  }
  if (forced && format.functions.empty()) refuse_format("tool_choice", "`tools` has no such function. Add it there.");
  if (forced) format.schema.reset();
  format.one_call_only = request.one_call_only || named.is_string();
  request.text_rules.format = {format.describe(request.prompter()), request.chat};
  try {
    return request.model->grammars(request.chat).compile(request.text_rules.format.description);
  } catch (const SchemaError& error) {
    refuse_format(forced ? "tools" : "response_format", error.what());
  }
}

}  // namespace finetune
