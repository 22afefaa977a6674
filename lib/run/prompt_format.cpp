#include "run/prompt_format.h"

#include "base/log.h"
#include "base/strings.h"
#include "picture/processor.h"
#include "run/picture_templates.h"
#include "text/chat.h"
#include "text/prompt_template.h"
#include "text/tokenizer_files.h"
#include "text/vocabulary.h"

namespace finetune {
namespace {

constexpr std::string_view kContent = "message['content']";

std::string ask_to_fill_in(const char* key, const std::string& text) {
  return fmt::format(
      "{} has several columns, or formats a number, so it cannot be a chat template. Fill it in for each request:\n{}",
      key, text);
}

// JSON values are valid Jinja, except for null.
std::string set_variables(const std::string& object) {
  std::string statements;
  const OrderedJson variables = OrderedJson::parse(object.empty() ? "{}" : object);
  for (const auto& [name, value] : variables.items())
    statements += fmt::format("{{%- set {} = {} %}}", name, value.is_null() ? "none" : dump_json(value));
  return statements;
}

// Jinja statements that rewrite `messages` into training's turns. A system prompt in the request is kept.
std::string rewrite_turns(const ChatConfig& chat, bool pictures, std::vector<std::string>& left_to_user) {
  if (!chat.user) return "";
  std::optional<std::string> user =
      PromptTemplate(chat.user, std::nullopt, "").as_jinja(pictures ? kTextOfTurn : kContent);
  if (!user) left_to_user.push_back(ask_to_fill_in("prompt.chat.user", *chat.user));
  std::string system;
  if (chat.system) {
    const PromptTemplate turn(chat.system, std::nullopt, "");
    system = turn.render(std::vector<std::string_view>(turn.columns().size()));
    if (!turn.columns().empty() && !trim(std::exchange(system, "")).empty())
      left_to_user.push_back("prompt.chat.system has a column, so give it with each request:\n" + *chat.system);
  }
  const std::string placing = pictures && user ? parts_around_text(std::exchange(*user, "turn.parts")) : "";
  if (user.value_or(std::string(kContent)) == kContent && system.empty()) return "";
  return fmt::format(R"({{%- set trained = namespace(messages=[]) %}}
{{%- if {} and messages[0]['role'] != 'system' %}}
  {{%- set trained.messages = [{{'role': 'system', 'content': {}}}] %}}
{{%- endif %}}
{{%- for message in messages %}}
  {{%- if message['role'] == 'user' %}}
    {}{{%- set trained.messages = trained.messages + [{{'role': 'user', 'content': {}}}] %}}
  {{%- else %}}
    {{%- set trained.messages = trained.messages + [message] %}}
  {{%- endif %}}
{{%- endfor %}}
{{%- set messages = trained.messages %}})",
                     !system.empty(), dump_json(system), placing, user.value_or(std::string(kContent)));
}

std::string template_of_chat(const Recipe& recipe) {
  const std::optional<std::string> source = recipe.chat_template().sole_source();
  return source ? *source
                : read_vocabulary(recipe.model().folder, recipe.model().vocabulary_size).chat_template.value();
}

PromptFormat format_of_chat(const ChatConfig& chat, const Recipe& recipe) {
  PromptFormat format;
  const std::string before = set_variables(chat.template_kwargs) +
                             rewrite_turns(chat, recipe.config().prompt.names_images(), format.left_to_user);
  if (!before.empty()) format.chat_template = before + template_of_chat(recipe);
  return format;
}

// Renders each exchange like a training row. Training had no system prompt, so a system turn is plain leading text.
// `mark` is the text for a picture, if the rows have any.
std::string rows_as_chat(const std::string& opening, const std::string& prompt,
                         const std::optional<std::string>& mark) {
  std::string request = fmt::format("{{{{- {} }}}}", prompt);
  if (mark) {
    request =
        parts_around_text(prompt) +
        fmt::format(
            "{{%- for part in turn.parts %}}{{{{- part['text'] if part['type'] == 'text' else {} }}}}{{%- endfor %}}",
            dump_json(*mark));
  }
  return fmt::format(R"({{{{- {} }}}}
{{%- for message in messages %}}
  {{%- if message['role'] == 'user' %}}
    {}
  {{%- elif message['role'] == 'assistant' %}}
    {{{{- message['content'] + eos_token }}}}
  {{%- else %}}
    {{{{- message['content'] + "\n\n" }}}}
  {{%- endif %}}
{{%- endfor %}})",
                     dump_json(opening), request);
}

constexpr const char* kProbe = "a";

TokenIds tokens_of_probe(const std::string& source, const Prompter& prompter) {
  const ChatTemplate chat(prompter.recipe().model().folder, {.template_text = source});
  const std::string text = chat.render_prompt({OrderedJson::array({{{"role", "user"}, {"content", kProbe}}})});
  return prompter.tokenizer().encode(text, Tokenizer::Specials::Omit);
}

// For rows of a prompt and a target, or of documents.
PromptFormat format_of_text(const Prompter& prompter, Runtime runtime) {
  const Config& config = prompter.recipe().config();
  const Tokenizer& tokenizer = prompter.tokenizer();
  TokenIds opening = tokenizer.encode("", Tokenizer::Specials::AddBefore);
  PromptFormat format;
  std::optional<std::string> mark;
  if (config.prompt.names_images()) mark = prompter.recipe().pictures().processor().mark_in_plain_text();
  const std::string content(mark ? kTextOfTurn : kContent);
  std::optional<std::string> prompt = content;
  if (config.prompt.document_column) {
    if (const auto eos = tokenizer.eos_id(); eos && opening.empty()) opening.push_back(*eos);
  } else {
    const FeatureConfig& input = config.input_feature.value();
    const PromptTemplate written(config.prompt.text, config.prompt.task, input.column);
    prompt = written.as_jinja(content);
    format.rewrites_text = input.lowercase || (prompt && written.rewrites_cells());
    if (!prompt) format.left_to_user.push_back(ask_to_fill_in("prompt.template", config.prompt.text.value()));
  }
  if (!config.prompt.text && !config.prompt.task && has_chat_template(prompter.recipe().model())) {
    format.left_to_user.emplace_back(
        "the run had no prompt template, so the export's chat template passes a request on as it is. To keep the "
        "base's, add --set 'prompt={chat: {column: messages}}'.");
  }
  std::string expression = prompt.value_or(content);
  if (config.prompt.needs_features() && config.input_feature.value().lowercase)
    expression = fmt::format("({}) | lower", expression);
  std::string bos;
  for (const int32_t id : opening) bos += tokenizer.decode({&id, 1}, false);
  format.chat_template = rows_as_chat(bos, expression, mark);
  if (runtime != Runtime::Transformers || mark || tokenizer.encode(kProbe, Tokenizer::Specials::Omit).empty())
    return format;

  // SentencePiece's space before the first word, which Transformers leaves out where a special token comes first.
  const std::string spaced = rows_as_chat(bos + " ", expression, std::nullopt);
  const TokenIds trained =
      prompt ? prompter.from_text(kProbe) : tokenizer.encode(kProbe, Tokenizer::Specials::AddBefore);
  if (tokens_of_probe(spaced, prompter) == trained && tokens_of_probe(*format.chat_template, prompter) != trained)
    format.chat_template = spaced;
  return format;
}

// Keeps only the token ids of the base's generation settings, since `predict` ignores the rest.
void write_generation_config(const fs::path& folder, const Prompter& prompter) {
  const fs::path path = folder / "generation_config.json";
  const Json base = fs::exists(path) ? read_json(path) : Json::object();
  const GenerationConfig& generation = prompter.recipe().config().generation;
  const bool samples = generation.do_sample && generation.temperature > 0;
  OrderedJson settings = {{"do_sample", samples}, {"repetition_penalty", generation.repetition_penalty}};
  // Transformers refuses these three beside greedy decoding.
  if (samples)
    settings.update(
        {{"temperature", generation.temperature}, {"top_k", generation.top_k}, {"top_p", generation.top_p}});
  if (generation.max_new_tokens) settings["max_new_tokens"] = *generation.max_new_tokens;
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"})
    if (base.contains(key)) settings[key] = base[key];
  const TokenIds stop_ids = prompter.recipe().has_tokenizer() ? prompter.stop_ids() : TokenIds();
  if (stop_ids.size() > base.value("eos_token_id", Json()).size()) settings["eos_token_id"] = stop_ids;
  write_json(path, settings);
}

// Transformers scores the last token that is not padding, and many bases pad with the EOS that ends every row.
void choose_pad_token(const fs::path& folder, const Prompter& prompter) {
  const ModelText& text = prompter.recipe().model();
  const Vocabulary vocabulary = read_vocabulary(text.folder, text.vocabulary_size);
  const TokenIds stop_ids = prompter.stop_ids();
  TokenIds candidates;
  if (vocabulary.named_ids.contains("pad_token")) candidates.push_back(vocabulary.named_ids.at("pad_token"));
  for (int32_t id = 0; id < text.vocabulary_size; ++id)
    if (prompter.tokenizer().is_special(id)) candidates.push_back(id);
  const auto pad = std::ranges::find_if(
      candidates, [&](int32_t id) { return std::ranges::count(stop_ids, id) == 0 && !prompter.shows(id); });
  // With no pad token, Transformers scores the last token of one row at a time.
  const Json id = pad == candidates.end() ? Json() : Json(*pad);
  const Json token = pad == candidates.end() ? Json() : Json(vocabulary.pieces[*pad]);
  for (const char* file : {"tokenizer_config.json", "special_tokens_map.json"})
    edit_json(folder / file, [&](Json& settings) { settings["pad_token"] = token; });
  for (const char* file : {"config.json", "generation_config.json"}) {
    edit_json(folder / file, [&](Json& settings) {
      settings["pad_token_id"] = id;
      if (settings.contains("text_config")) settings["text_config"]["pad_token_id"] = id;
    });
  }
}

}  // namespace

bool writes_turns(std::string_view chat_template) {
  return chat_template.find("{%- set messages = trained.messages %}") != std::string_view::npos;
}

PromptFormat prompt_format(const Prompter& prompter, Runtime runtime) {
  const Recipe& recipe = prompter.recipe();
  const PromptConfig& prompt = recipe.config().prompt;
  if (!recipe.has_tokenizer()) return {};
  PromptFormat format = prompt.chat ? format_of_chat(*prompt.chat, recipe) : format_of_text(prompter, runtime);
  if (runtime != Runtime::LlamaCpp) return format;
  if (auto helped = with_media_markers(format.chat_template ? *format.chat_template : template_of_chat(recipe), recipe))
    format.chat_template = std::move(helped);
  return format;
}

void fit_text_files(const fs::path& folder, const Prompter& prompter) {
  write_generation_config(folder, prompter);
  if (const std::string& overrides = prompter.recipe().config().preprocessing.image_processor_kwargs;
      !overrides.empty())
    write_processor_overrides(folder, Json::parse(overrides));
  if (!prompter.recipe().has_tokenizer()) return;
  if (prompter.recipe().config().trainer.objective().reward_model()) return choose_pad_token(folder, prompter);
  make_tokens_ordinary(folder, prompter.answer_tokens());
}

void note_system_prompt(const Config& config, const fs::path& output) {
  if (!config.prompt.chat || !config.prompt.chat->system) return;
  log::note("{} holds the system prompt, which anyone who gets it can read.", output.string());
}

}  // namespace finetune
