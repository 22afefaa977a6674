#include "config/rules.h"

#include <cmath>

#include "base/regex.h"
#include "config/compatibility.h"
#include "config/kinds.h"

namespace finetune {
namespace {

// Reports on the keys under `section`, each at the place where the user wrote it. A message continues its key.
struct Rules {
  const Node& root;
  Findings& findings;
  std::string section;

  Origin origin(std::string_view key) const { return origin_of(root, join_key(section, key)); }
  void refuse(bool broken, std::string_view key, std::string_view message) const {
    if (broken) findings.error(origin(key), message);
  }
  void note(bool applies, std::string_view key, std::string_view message) const {
    if (applies) findings.note(origin(key), message);
  }
  // Nothing if the key is absent or is not a number from `lowest`.
  std::optional<double> written_number(std::string_view key, kinds::Bound lowest) const {
    return root.has(key) ? kinds::number(lowest).read(*root.find(key)) : std::nullopt;
  }
};

// The names in a template's {fields}. An unmatched brace is reported, and gives no value.
std::optional<std::set<std::string>> template_fields(const Rules& rules, std::string_view key, std::string_view text) {
  std::set<std::string> fields;
  for (size_t at = 0; (at = text.find_first_of("{}", at)) != std::string_view::npos;) {
    if (at + 1 < text.size() && text[at + 1] == text[at]) {
      at += 2;
      continue;
    }
    const size_t end = text.find_first_of("{}", at + 1);
    const bool unmatched = text[at] == '}' || end == std::string_view::npos || text[end] == '{';
    rules.refuse(unmatched, key, "has an unmatched brace. Write {column} for a cell, and {{ or }} for a brace itself.");
    if (unmatched) return std::nullopt;
    const std::string_view field = text.substr(at + 1, end - at - 1);
    fields.emplace(field.substr(0, field.find_first_of(":!")));
    at = end + 1;
  }
  return fields;
}

void check_features(const Config& config, const Rules& rules) {
  const auto& input = config.input_feature;
  const auto& output = config.output_feature;
  for (const auto& [list, feature] : {std::pair{"input_features", &input}, {"output_features", &output}}) {
    rules.refuse(
        !*feature && config.prompt.needs_features(), list,
        fmt::format("is required. Add `{}: [{{name: COLUMN, type: text}}]`, or set prompt.chat.column.", list));
  }
  if (input && output && input->column == output->column && config.prompt.empty()) {
    rules.findings.warning(rules.origin("output_features"),
                           "is the input's column, which teaches the model to copy its prompt. To train on the text "
                           "itself, set prompt.text.column in place of the features.");
  }
  const TrainerConfig& trainer = config.trainer;
  if (trainer.objective().supervised()) return;
  const std::string message = "cannot be combined with `trainer.type: " + name_of(trainer.type) + "`. Use `finetune`.";
  rules.refuse(config.classifies(), "output_features.0.type", message);
  rules.refuse(config.prompt.document_column.has_value(), "prompt.text", message);
  rules.refuse(trainer.compares_answers() && output && output->column == trainer.preference.rejected_column,
               "output_features", "is trainer.rejected_column too. Name the column of the chosen answer.");
}

void check_template(const Config& config, const Rules& rules) {
  const PromptConfig& prompt = config.prompt;
  constexpr const char* kKey = "prompt.template";
  rules.refuse(prompt.chat && (prompt.text || prompt.task), prompt.text ? kKey : "prompt.task",
               "cannot be combined with prompt.chat, where the chat template makes the prompt. Remove one of the two, "
               "or move the text to prompt.chat.user.");
  rules.refuse(prompt.document_column && (prompt.text || prompt.task || prompt.chat || config.classifies()),
               "prompt.text",
               "trains on whole documents, which have no prompt and no class. Remove prompt.text, or the prompt and "
               "`type: category`.");
  rules.refuse(prompt.document_column && prompt.names_images(), "prompt.image_columns",
               "cannot be combined with prompt.text, whose documents are text alone. Remove one of the two.");
  const auto fields = prompt.text ? template_fields(rules, kKey, *prompt.text) : std::nullopt;
  if (!fields) return;
  const bool uses_task = fields->contains("__task__");
  rules.refuse(prompt.task && !uses_task, kKey, "does not use prompt.task. Add {__task__} to the template.");
  rules.refuse(!prompt.task && uses_task, kKey, "uses {__task__}. Set prompt.task too.");
  rules.refuse(fields->contains("__context__"), kKey, "uses {__context__}, but retrieval is not supported. Remove it.");
  rules.refuse(fields->size() == fields->count("__task__"), kKey,
               "names no column, so every row would get the same prompt. Add {COLUMN} or {__sample__}.");
  if (!config.output_feature) return;
  const std::string& answer = config.output_feature->column;
  rules.refuse(fields->contains(answer), kKey,
               "names the output column, so the prompt would hold the answer. Remove {" + answer +
                   "}: the answer is appended to the prompt.");
}

void check_no_input_template(const PromptConfig& prompt, const Rules& rules) {
  if (!prompt.no_input_template) return;
  constexpr const char* kKey = "prompt.no_input_template";
  const std::optional<std::string>& full = prompt.chat ? prompt.chat->user : prompt.text;
  rules.refuse(!full, kKey, "stands in for prompt.template or prompt.chat.user. Add one of those, or remove this key.");
  if (!full) return;
  const auto own = template_fields(rules, kKey, *prompt.no_input_template);
  const auto all = template_fields(rules, prompt.chat ? "prompt.chat.user" : "prompt.template", *full);
  rules.refuse(own && all && (own->empty() || own == all || !std::ranges::includes(*all, *own)), kKey,
               "must name some of the full template's columns, and not all. Leave out the columns that may be empty.");
}

void check_chat(const ChatConfig& chat, const Config& config, const Rules& rules) {
  for (const auto& [role, text] :
       {std::pair{"system", &chat.system}, {"user", &chat.user}, {"assistant", &chat.assistant}}) {
    const std::string key = join_key("prompt.chat", role);
    const auto fields = *text ? template_fields(rules, key, **text) : std::nullopt;
    const bool may_be_fixed = text == &chat.system || (text == &chat.user && config.prompt.names_images());
    rules.refuse(fields && fields->empty() && !may_be_fixed, key,
                 R"(names no column. Write it like "{COLUMN}", with the quotes.)");
  }
  rules.refuse(chat.template_from && (chat.template_file || chat.template_text), "prompt.chat.template_from",
               "cannot be combined with template_file or template_text. Keep only one.");
  rules.refuse(!chat.user && (chat.system || chat.assistant), "prompt.chat.user",
               R"(is required beside `system` and `assistant`. Write it like "{question}".)");
  rules.refuse(chat.user && (chat.column != "messages" || chat.completion_column), "prompt.chat.user",
               "takes the place of `column` and `completion_column`. Remove `user`, or those two keys.");
  rules.refuse(chat.user && !chat.assistant && !config.output_feature && !config.trainer.samples_answers(),
               "prompt.chat.assistant", R"(is required beside `user`. Write it like "{answer}".)");
}

// The features and the prompt, at the top level or in an entry of `datasets`.
void check_layout(const Config& config, const Rules& rules) {
  check_features(config, rules);
  check_template(config, rules);
  check_no_input_template(config.prompt, rules);
  if (config.prompt.chat) check_chat(*config.prompt.chat, config, rules);
}

void check_datasets(const Config& config, const Rules& rules) {
  if (config.datasets.empty()) return;
  rules.refuse(!config.dataset.empty() || !config.training_set.empty(),
               config.dataset.empty() ? "training_set" : "dataset",
               "cannot be combined with `datasets`. Make it an entry of `datasets`.");
  std::set<std::string> names;
  for (size_t index = 0; index < config.datasets.size(); ++index) {
    const DatasetConfig& dataset = config.datasets[index];
    const Rules entry{rules.root, rules.findings, fmt::format("datasets.{}", index)};
    const Config own = config.for_dataset(index);
    entry.refuse(dataset.path.empty(), "path", "is required. Name the file.");
    entry.refuse(!names.insert(dataset.name).second, "name", "repeats an earlier dataset's name. Choose another name.");
    entry.refuse(own.classifies() != config.classifies(), "output_features",
                 "must be of `type: category` in all of `datasets`, or in none.");
    if (dataset.input_feature || dataset.output_feature || !dataset.prompt.empty()) check_layout(own, entry);
  }
  rules.refuse(std::ranges::max(config.datasets, {}, &DatasetConfig::weight).weight == 0, "datasets",
               "all have a weight of 0, which leaves nothing to train on. Raise a weight.");
}

// The scores that training takes of generated answers.
void check_generation(const Config& config, const Rules& rules) {
  const TrainerConfig& trainer = config.trainer;
  const bool has_command = trainer.reinforcement.command.command.has_value();
  const bool selects = trainer.needs_answers(trainer.validation_metric);
  const char* key = selects ? "trainer.validation_metric" : "trainer.generate_on";
  const bool generates = selects || !trainer.generate_on.empty();
  rules.refuse(selects && trainer.validation_metric == "reward" && !has_command, key,
               "needs a --reward_command, or `trainer.type: grpo` or `ppo`. Add one, or use `loss`.");
  rules.refuse(
      generates && (config.classifies() || trainer.objective().reward_model() || config.prompt.document_column), key,
      "needs generated answers, which classifiers, reward models and documents lack. Remove the key.");
  rules.refuse(generates && trainer.skip_all_evaluation, key,
               "cannot be combined with trainer.skip_all_evaluation. Remove one of the two.");
  rules.refuse(trainer.generates_on("training") && !trainer.evaluate_training_set, "trainer.generate_on",
               "names the training rows, which are not evaluated. Set trainer.evaluate_training_set to true.");
  if (!has_command || generates || trainer.samples_answers()) return;
  rules.findings.error({.flag = "--reward_command", .key = "trainer.type"},
                       "must be `grpo` or `ppo` to learn from a reward command. To choose the best adapter by the "
                       "command, set trainer.validation_metric to `reward`.");
}

void check_objective(const Config& config, const Rules& rules) {
  const TrainerConfig& trainer = config.trainer;
  const std::string& metric = trainer.validation_metric;
  constexpr const char* kMetric = "trainer.validation_metric";
  rules.refuse((metric == "accuracy" || metric == "f1_macro") && !config.classifies(), kMetric,
               "needs an output feature of `type: category`. Use `loss`.");
  rules.refuse(metric == "preference_accuracy" && !trainer.compares_answers(), kMetric,
               "needs a trainer.type for preferences. Use `loss`.");
  if (trainer.objective().supervised()) return;
  for (const char* key : {"adapter.dropout", "model_parameters.neftune_noise_alpha"}) {
    rules.note(rules.written_number(key, kinds::above(0)).has_value(), key,
               fmt::format("no effect: `{}` trains without it, as in TRL.", name_of(trainer.type)));
  }
  rules.note(trainer.preference.ipo && trainer.preference.dpo_label_smoothing > 0, "trainer.dpo_label_smoothing",
             "no effect, since the loss is IPO's.");
  if (!trainer.objective().reward_model()) return;
  rules.note(trainer.sample_answers > 0, "trainer.sample_answers", "no effect, since a reward model does not answer.");
  constexpr const char* kNoHead = "names lm_head, which a reward model does not use. Remove lm_head.";
  rules.refuse(std::ranges::count(config.adapter.modules_to_save, "lm_head") > 0, "adapter.modules_to_save", kNoHead);
  rules.refuse(std::ranges::count(config.adapter.target_modules, "lm_head") > 0, "adapter.target_modules", kNoHead);
}

// PEFT can wrap the embedding, and the head, in only one way each.
void check_embeddings(const Config& config, const Rules& rules) {
  const AdapterConfig& adapter = config.adapter;
  if (adapter.pretrained_adapter_weights) return;
  const auto saves = [&](const char* matrix) { return std::ranges::count(adapter.modules_to_save, matrix) > 0; };
  const bool adds_tokens = !config.model_parameters.new_tokens.empty();
  rules.refuse(!adapter.trainable_token_indices.empty() && !adapter.modules_to_save.empty(),
               "adapter.trainable_token_indices", "cannot be combined with modules_to_save. Keep only one.");
  rules.refuse(adds_tokens && saves("embed_tokens") != saves("lm_head") && !config.trainer.objective().reward_model(),
               "adapter.modules_to_save", "must name both embed_tokens and lm_head, or neither, beside new_tokens.");
  const auto refuse_with_head = [&](bool given, const char* other) {
    rules.refuse(given && std::ranges::count(adapter.target_modules, "lm_head") > 0, "adapter.target_modules",
                 fmt::format("LoRA on lm_head cannot be combined with {}. Remove one of the two.", other));
  };
  refuse_with_head(saves("lm_head"), "modules_to_save: [lm_head]");
  refuse_with_head(adds_tokens || !adapter.trainable_token_indices.empty(), "new_tokens or trainable_token_indices");
  refuse_with_head(adapter.use_dora, "use_dora");
  refuse_with_head(adapter.init == LoraInit::Pissa || adapter.init == LoraInit::LoftQ, "this init_lora_weights");
}

void check_parameters(const AdapterConfig& adapter, const Rules& rules) {
  if (adapter.pretrained_adapter_weights) return;
  for (const auto& [key, fix] : conflicts_with_parameters(adapter))
    rules.refuse(true, key, fmt::format("cannot be combined with adapter.target_parameters. {}.", fix));
}

void check_preprocessing(const Config& config, const Rules& rules) {
  const PreprocessingConfig& data = config.preprocessing;
  rules.refuse(data.sample_size && data.sample_ratio < 1, "preprocessing.sample_size",
               "cannot be combined with sample_ratio. Keep only one.");
  const auto [training, validation, test] = data.split.probabilities;
  const double sum = training + validation + test;
  constexpr const char* kShares = "preprocessing.split.probabilities";
  rules.refuse(std::abs(sum - 1) > 1e-6, kShares, fmt::format("add up to {:.7g}. Make them add up to 1.", sum));
  rules.refuse(training == 0, kShares, "leave no rows to train on. Make the first probability above 0.");
  if (data.split.may_be_random() || data.split.type == SplitType::Fixed) return;
  constexpr const char* kColumn = "preprocessing.split.column";
  const auto is_split_by = [&](const auto& feature) { return feature && feature->column == data.split.column; };
  const bool is_text =
      is_split_by(config.input_feature) || (is_split_by(config.output_feature) && !config.classifies());
  rules.refuse(!rules.root.has(kColumn), kColumn, "is required for this type of split. Name the column to split by.");
  rules.refuse(data.split.type != SplitType::Hash && is_text, kColumn,
               "is one of the text features. Name a column of categories or dates.");
}

void check_loop(const Config& config, const Rules& rules) {
  const TrainerConfig& trainer = config.trainer;
  rules.refuse(trainer.steps_per_checkpoint > 0 && trainer.checkpoints_per_epoch > 0, "trainer.checkpoints_per_epoch",
               "cannot be combined with steps_per_checkpoint. Keep only one.");
  if (const AutoCount rows = trainer.effective_batch_size) {
    for (const auto& [key, factor] :
         {std::pair{"batch_size", trainer.batch_size.value_or(1)},
          {"gradient_accumulation_steps", trainer.gradient_accumulation_steps.value_or(1)}}) {
      rules.refuse(*rows % factor != 0, "trainer.effective_batch_size",
                   fmt::format("{} is not a multiple of {}, which is {}. Change either key, or set it to `auto`.",
                               *rows, key, factor));
    }
    const std::optional<double> most = rules.written_number("trainer.max_batch_size", kinds::from(1));
    rules.refuse(most && *most < static_cast<double>(*rows), "trainer.max_batch_size",
                 "is below effective_batch_size. Raise it or remove it.");
  }
  if (!rules.root.has("trainer.validation_field") || !config.output_feature) return;
  const std::string& field = rules.root.find("trainer.validation_field")->text;
  rules.refuse(field != "combined" && field != config.output_feature->name, "trainer.validation_field",
               fmt::format("must be `{}` or `combined`.", config.output_feature->name));
}

void check_optimizer(const TrainerConfig& trainer, const Rules& rules) {
  const OptimizerConfig& optimizer = trainer.optimizer;
  rules.refuse(optimizer.type != OptimizerType::Sgd && optimizer.momentum > 0, "trainer.optimizer.momentum",
               "belongs to `sgd`. Set trainer.optimizer.betas in its place.");
  rules.refuse(optimizer.nesterov && (optimizer.momentum == 0 || optimizer.dampening > 0), "trainer.optimizer.nesterov",
               "needs `sgd` with a momentum and no dampening. Change those keys, or remove `nesterov`.");
  rules.note(optimizer.momentum == 0 && optimizer.dampening > 0, "trainer.optimizer.dampening",
             "no effect without a momentum.");
  const SchedulerConfig& schedule = trainer.learning_rate_scheduler;
  rules.refuse(schedule.wsd_warmup_fraction + schedule.wsd_stable_fraction > 1 + 1e-9,
               "trainer.learning_rate_scheduler.wsd_stable_fraction",
               "and wsd_warmup_fraction add up to more than 1. Lower either fraction.");
  const bool own_warmup = schedule.decay == Decay::OneCycle || schedule.decay == Decay::WarmupStableDecay;
  rules.note(own_warmup && (schedule.warmup_fraction + schedule.warmup_evaluations > 0 || schedule.warmup_updates > 0),
             "trainer.learning_rate_scheduler.decay", "has a warm-up of its own, so the warmup keys have no effect.");
}

// Notes Ludwig's defaults that suit LoRA badly, and settings that other settings make idle.
void note_surprises(const Config& config, const Rules& rules) {
  const TrainerConfig& trainer = config.trainer;
  const SplitConfig& split = config.preprocessing.split;
  const bool sets_given = !config.training_set.empty() || !config.validation_set.empty() || !config.test_set.empty();
  const auto note_default = [&](bool applies, const char* key, const char* message) {
    if (applies && !rules.root.has(key))
      rules.findings.note(fmt::format("{} is Ludwig's default of {}.", key, message));
  };
  if (!rules.root.has("trainer"))
    rules.findings.note("there is no trainer section: Ludwig would not train, but finetune does.");
  note_default(true, "trainer.learning_rate", "0.001, which is high for LoRA; 0.0002 is usual");
  note_default(!trainer.train_steps && !trainer.max_updates, "trainer.epochs", "100; 1 to 3 is usual");
  note_default(split.type != SplitType::Fixed && !sets_given, "preprocessing.split.probabilities",
               "[0.7, 0.1, 0.2], which holds out 30% of the rows");

  const BackendConfig& backend = config.backend;
  const std::string not_pipeline = "no effect, since the backend is " + name_of(backend.type) + ", not pipeline.";
  rules.note(!backend.pipelined() && !backend.device_map.empty(), "backend.device_map", not_pipeline);
  rules.note(!backend.pipelined() && !backend.max_memory.empty(), "backend.max_memory", not_pipeline);
  rules.note(trainer.train_steps && trainer.max_updates, "trainer.train_steps",
             "no effect, since trainer.max_updates is set.");
  rules.note(trainer.enable_gradient_checkpointing && trainer.recompute == Recompute::None,
             "trainer.enable_gradient_checkpointing", "no effect, since trainer.recompute is none.");
  rules.note(split.may_be_random() && sets_given && split.probabilities != std::array{0.7, 0.1, 0.2},
             "preprocessing.split.probabilities", "no effect, since the sets are given.");
  rules.note(split.type == SplitType::Random && split.column != "split", "preprocessing.split.column",
             "no effect, since preprocessing.split.type is random.");
}

void check_reward(const RewardConfig& reward, const Rules& rules) {
  const auto check_key = [&](const char* key, bool given, RewardType type, const std::string& name) {
    rules.refuse(given && reward.type != type, key,
                 "belongs to `type: " + name + "`. Set that type, or remove the key.");
    rules.refuse(!given && reward.type == type && type != RewardType::Json, key,
                 "is required for `type: " + name + "`. Add the key.");
  };
  check_key("pattern", reward.pattern.has_value(), RewardType::Regex, "regex");
  check_key("keys", !reward.keys.empty(), RewardType::Json, "json");
  check_key("target", reward.target.has_value(), RewardType::Length, "length");
  check_key("path", reward.path.has_value(), RewardType::Model, "model");
  try {
    if (reward.pattern) Regex::for_searching(*reward.pattern);
  } catch (const ConfigError& error) {
    rules.findings.error(rules.origin("pattern"), error.what());
  }
}

void check_reinforcement(const Config& config, bool trained, const Rules& rules) {
  const ReinforcementConfig& settings = config.trainer.reinforcement;
  if (!config.trainer.samples_answers()) return;
  for (size_t index = 0; index < settings.rewards.size(); ++index)
    check_reward(settings.rewards[index], {rules.root, rules.findings, fmt::format("trainer.rewards.{}", index)});
  const GenerationConfig& generation = config.generation;
  rules.refuse(!trained && (!generation.do_sample || generation.temperature == 0),
               generation.do_sample ? "generation.temperature" : "generation.do_sample",
               "makes decoding greedy, but learning from rewards needs samples. Remove the key.");
}

}  // namespace

void check_rules(const Config& config, const Node& root, bool trained, Findings& findings) {
  const Rules rules{root, findings};
  const char* reason =
      config.quantization ? "a base with `quantization` cannot itself be trained" : "full fine-tuning is not supported";
  rules.refuse(!root.has("adapter"), "adapter",
               fmt::format("is required, since {}. Add `adapter: {{type: lora}}`.", reason));
  rules.refuse(!config.dataset.empty() && !config.training_set.empty(), "training_set",
               "takes the place of `dataset`. Give only one.");
  for (const auto& [key, message] : find_conflicts(config)) findings.error(rules.origin(key), message);
  check_datasets(config, rules);
  if (config.datasets.empty() || root.has("prompt") || root.has("input_features") || !config.input_feature)
    check_layout(config, rules);
  check_objective(config, rules);
  if (!trained) check_generation(config, rules);
  check_embeddings(config, rules);
  check_parameters(config.adapter, rules);
  check_preprocessing(config, rules);
  check_loop(config, rules);
  check_optimizer(config.trainer, rules);
  const ModelParameters& model = config.model_parameters;
  rules.refuse(model.rope_type.empty() != (model.rope_factor == 1), "model_parameters.rope_scaling",
               "needs both a type and a factor above 1, such as `{rope_type: linear, factor: 2}`.");
  note_surprises(config, rules);
  check_reinforcement(config, trained, rules);
}

}  // namespace finetune
