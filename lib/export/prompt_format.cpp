#include "export/prompt_format.h"

#include "base/log.h"
#include "base/strings.h"
#include "text/chat.h"
#include "text/prompt_template.h"
#include "text/vocabulary.h"

namespace finetune {
namespace {

constexpr std::string_view kContent = "message['content']";

void warn_of_lost_format(const char* key, const std::string& text) {
  log::warning(
      "{} has several columns, or formats a number, so it cannot be a chat template. Fill it in for each request:\n{}",
      key, text);
}

// JSON is Jinja, but for null.
std::string set_variables(const std::string& object) {
  std::string statements;
  const OrderedJson variables = OrderedJson::parse(object.empty() ? "{}" : object);
  for (const auto& [name, value] : variables.items()) {
    statements += fmt::format("{{%- set {} = {} %}}", name, value.is_null() ? "none" : dump_json(value));
  }
  return statements;
}

// Statements that rewrite `messages` as training made its turns. A system prompt of the request's own stays.
std::string rewrite_turns(const ChatConfig& chat) {
  if (!chat.user) return "";
  std::optional<std::string> user = PromptTemplate(chat.user, std::nullopt, "").as_jinja(kContent);
  if (!user) warn_of_lost_format("prompt.chat.user", *chat.user);
  std::string system;
  if (chat.system) {
    const PromptTemplate turn(chat.system, std::nullopt, "");
    system = turn.render(std::vector<std::string_view>(turn.columns().size()));
    if (!turn.columns().empty() && !trim(std::exchange(system, "")).empty())
      log::warning("prompt.chat.system has a column, so give it with each request:\n{}", *chat.system);
  }
  if (user.value_or(std::string(kContent)) == kContent && system.empty()) return "";
  return fmt::format(R"({{%- set trained = namespace(messages=[]) %}}
{{%- if {} and messages[0]['role'] != 'system' %}}
  {{%- set trained.messages = [{{'role': 'system', 'content': {}}}] %}}
{{%- endif %}}
{{%- for message in messages %}}
  {{%- if message['role'] == 'user' %}}
    {{%- set trained.messages = trained.messages + [{{'role': 'user', 'content': {}}}] %}}
  {{%- else %}}
    {{%- set trained.messages = trained.messages + [message] %}}
  {{%- endif %}}
{{%- endfor %}}
{{%- set messages = trained.messages %}})",
                     !system.empty(), dump_json(system), user.value_or(std::string(kContent)));
}

PromptFormat format_of_chat(const ChatConfig& chat, const ModelText& text) {
  const std::string before = set_variables(chat.template_kwargs) + rewrite_turns(chat);
  if (before.empty()) return {};
  return {before + (chat.template_file ? read_file(*chat.template_file)
                                       : read_vocabulary(text.folder, text.vocabulary_size).chat_template.value())};
}

// Each exchange is written as a row was. Training had no system prompt, so one is simply put first.
std::string rows_as_chat(const std::string& opening, const std::string& prompt) {
  return fmt::format(R"({{{{- {} }}}}
{{%- for message in messages %}}
  {{%- if message['role'] == 'user' %}}
    {{{{- {} }}}}
  {{%- elif message['role'] == 'assistant' %}}
    {{{{- message['content'] + eos_token }}}}
  {{%- else %}}
    {{{{- message['content'] + "\n\n" }}}}
  {{%- endif %}}
{{%- endfor %}})",
                     dump_json(opening), prompt);
}

bool gives_trained_tokens(const std::string& source, const Prompter& prompter) {
  constexpr const char* kProbe = "a";
  if (prompter.tokenizer().encode(kProbe, Tokenizer::Specials::Omit).empty()) return false;
  const ChatTemplate chat(prompter.recipe().model().folder, {.template_text = source});
  const std::string text = chat.render_prompt({OrderedJson::array({{{"role", "user"}, {"content", kProbe}}})});
  return prompter.tokenizer().encode(text, Tokenizer::Specials::Omit) == prompter.from_text(kProbe);
}

PromptFormat format_of_columns(const Prompter& prompter, Runtime runtime) {
  const Config& config = prompter.recipe().config();
  const FeatureConfig& input = config.input_feature.value();
  const PromptTemplate written(config.prompt.text, config.prompt.task, input.column);
  std::optional<std::string> prompt = written.as_jinja(kContent);
  if (!prompt) {
    warn_of_lost_format("prompt.template", config.prompt.text.value());
    return {};
  }
  if (input.lowercase) prompt = fmt::format("({}) | lower", *prompt);
  if (config.prompt.empty() && has_chat_template(prompter.recipe().model())) {
    log::note(
        "the run had no prompt template, so the export's chat template passes a request on as it is. To keep the "
        "base's, add --set prompt.chat.column=messages.");
  }
  const Tokenizer& tokenizer = prompter.tokenizer();
  std::string bos;
  for (const int32_t id : tokenizer.encode("", Tokenizer::Specials::AddBefore))
    bos += tokenizer.decode({&id, 1}, false);
  PromptFormat format{rows_as_chat(bos, *prompt), input.lowercase || written.rewrites_cells()};
  // SentencePiece's space before the first word, which Transformers leaves out where a special token comes first.
  const std::string spaced = rows_as_chat(bos + " ", *prompt);
  if (runtime == Runtime::Transformers && gives_trained_tokens(spaced, prompter) &&
      !gives_trained_tokens(*format.chat_template, prompter)) {
    format.chat_template = spaced;
  }
  return format;
}

}  // namespace

PromptFormat prompt_format(const Prompter& prompter, Runtime runtime) {
  const Recipe& recipe = prompter.recipe();
  const PromptConfig& prompt = recipe.config().prompt;
  if (!recipe.has_tokenizer() || prompt.document_column) return {};
  return prompt.chat ? format_of_chat(*prompt.chat, recipe.model()) : format_of_columns(prompter, runtime);
}

}  // namespace finetune
