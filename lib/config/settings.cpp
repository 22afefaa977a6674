#include "config/settings.h"

#include <algorithm>

#include "base/charset.h"
#include "config/kinds.h"
#include "config/names.h"

// To add a setting, give it a field in config.h and one declaration here: key, field, default, values, help.
namespace finetune {
namespace {

using namespace kinds;

// Whether a setting shapes what training gives. Paths do not: a run knows its model and data by their hashes.
enum class OnResume { Fixed, Free };
constexpr OnResume kFree = OnResume::Free;

// Declares settings under one key.
class Section {
 public:
  explicit Section(std::vector<Setting>& settings, std::string key = {}) : settings_(settings), key_(std::move(key)) {}

  Section operator/(std::string_view name) const { return Section(settings_, join_key(key_, name)); }

  // The same section, for settings that only these types of trainer read.
  Section of(const TrainerConfig& trainer, const std::vector<TrainerType>& types) const {
    Section narrowed = *this;
    narrowed.applies_ = [&trainer, types] { return std::ranges::count(types, trainer.type) > 0; };
    return narrowed;
  }

  template <typename T>
  void operator()(const char* name, T& field, const char* default_value, const Kind<T>& kind, const char* help,
                  OnResume on_resume = OnResume::Fixed) const {
    const auto read = [&field, kind](const Node& node) {
      const std::optional<T> value = kind.read(node);
      if (value) field = *value;
      return value.has_value();
    };
    settings_.push_back({join_key(key_, name), default_value, kind.description, help, on_resume == OnResume::Fixed,
                         read, [&field, kind] { return kind.write(field); }, applies_});
  }

  // A key of which Ludwig has several values and we have one.
  void only(const char* name, const std::string& value, const char* help,
            const std::vector<std::string>& unsupported) const {
    const Kind<bool> kind = choice<bool>({{value, true}}, unsupported);
    settings_.push_back({join_key(key_, name), value, kind.description, help, false,
                         [kind](const Node& node) { return kind.read(node).has_value(); },
                         [value] { return OrderedJson(value); }});
  }

 private:
  std::vector<Setting>& settings_;
  std::string key_;
  std::function<bool()> applies_ = [] { return true; };
};

constexpr const char* kRequired = "";

Kind<AutoCount> auto_count() { return optional(integer(1), "auto"); }
Kind<std::optional<int64_t>> optional_count() { return optional(integer(1)); }

Kind<Precision> precisions(bool with_fp8) {
  Names<Precision> names = {{"auto", Precision::Auto},         {"null", Precision::Auto},
                            {"float32", Precision::Float32},   {"fp32", Precision::Float32},
                            {"float16", Precision::Float16},   {"fp16", Precision::Float16},
                            {"bfloat16", Precision::BFloat16}, {"bf16", Precision::BFloat16}};
  if (with_fp8) names.emplace_back("fp8", Precision::Fp8);
  return choice(names);
}

Kind<Recompute> recompute_modes() {
  return choice<Recompute>({{"auto", Recompute::Auto},
                            {"none", Recompute::None},
                            {"partial", Recompute::Partial},
                            {"full", Recompute::Full},
                            {"offload", Recompute::Offload}});
}

// Ludwig's backends are read so that the compatibility rules can say what to use in their place.
Kind<BackendType> backends() {
  Kind<BackendType> kind = choice<BackendType>({{"local", BackendType::Local},
                                                {"fsdp", BackendType::Fsdp},
                                                {"pipeline", BackendType::Pipeline},
                                                {"ray", BackendType::Ray},
                                                {"deepspeed", BackendType::DeepSpeed},
                                                {"horovod", BackendType::Horovod}});
  kind.description = "one of `local`, `fsdp`, `pipeline`";
  return kind;
}

// One of some words, kept as text.
Kind<std::string> words(const std::vector<std::string>& all) {
  Names<std::string> names;
  for (const std::string& word : all) names.emplace_back(word, word == "null" ? "" : word);
  return choice(names);
}

Kind<std::vector<std::string>> name_list() {
  return {"a list of names, or `null`", [](const Node& node) -> std::optional<std::vector<std::string>> {
            std::vector<std::string> all;
            for (const Node& item : node.children) all.push_back(item.text);
            return node.is_null() || (node.is_list() && std::ranges::count(all, "") == 0) ? std::optional(all)
                                                                                          : std::nullopt;
          }};
}

Kind<std::string> character_set() {
  return {"a name from `iconv -l`, such as `CP1250`", [](const Node& node) {
            const std::optional<std::string> given = name().read(node);
            return given && is_charset(*given) ? given : std::nullopt;
          }};
}

Kind<int64_t> bit_widths() {
  return {"`4` or `8`", [](const Node& node) {
            const std::optional<int64_t> bits = integer(4).read(node);
            return bits == 4 || bits == 8 ? bits : std::nullopt;
          }};
}

Kind<TrainerType> trainer_types() {
  return choice<TrainerType>({{"finetune", TrainerType::Finetune},
                              {"dpo", TrainerType::Dpo},
                              {"simpo", TrainerType::Simpo},
                              {"orpo", TrainerType::Orpo},
                              {"kto", TrainerType::Kto},
                              {"reward", TrainerType::Reward},
                              {"grpo", TrainerType::Grpo},
                              {"ppo", TrainerType::Ppo}},
                             {"none"});
}

Kind<QuantType> quant_types() { return choice<QuantType>({{"nf4", QuantType::Nf4}, {"fp4", QuantType::Fp4}}); }

void declare_sources(const Section& add, Config& config, const fs::path& folder) {
  const Kind<Paths> path = file_paths(folder);
  add.only("model_type", "llm", "The kind of model.", {"ecd", "gbm"});
  add("base_model", config.base_model, kRequired, model_name(folder), "The model to adapt.", kFree);
  add("dataset", config.dataset, "null", path, "The rows, which `preprocessing.split` divides.", kFree);
  add("training_set", config.training_set, "null", path, "Training rows, in place of `dataset`.", kFree);
  add("validation_set", config.validation_set, "null", path,
      "Validation rows. With these or the next, `dataset` is not split.", kFree);
  add("test_set", config.test_set, "null", path, "Test rows.", kFree);
  add("random_seed", config.random_seed, "42", integer(0, 0xFFFFFFFF),
      "Seeds sampling, splitting, shuffling, the adapter's initialisation and dropout.");
}

void declare_feature(const Section& add, FeatureConfig& feature, bool output) {
  add("name", feature.name, kRequired, name(), "The feature's name.");
  if (output) {
    add("type", feature.category, "text",
        choice<bool>({{"text", false}, {"category", true}}, {"binary", "number", "sequence", "image", "audio"}),
        "With `category`, the column holds labels, and every answer is one of them.");
  } else {
    add.only("type", "text", "The feature's type.", {"category", "binary", "number", "sequence", "image", "audio"});
  }
  add("column", feature.column, "null", or_word(name(), "null", [&] { return feature.name; }),
      "Its column in the data, or a field in one, such as `meta.question`; `null` means the name.");
  const Section prepare = add / "preprocessing";
  prepare("max_sequence_length", feature.max_sequence_length, "null", optional_count(),
          output ? "Keeps only this many of the target's tokens."
                 : "The most tokens in the prompt. Its longest cells lose their ends to fit.");
  prepare("lowercase", feature.lowercase, "false", boolean(), "Lower-cases the text before tokenising.");
  prepare("missing_value_strategy", feature.missing_value_strategy, "drop_row",
          choice<MissingValues>({{"fill_with_const", MissingValues::FillWithConst},
                                 {"fill_with_mode", MissingValues::FillWithMode},
                                 {"bfill", MissingValues::BackFill},
                                 {"backfill", MissingValues::BackFill},
                                 {"ffill", MissingValues::ForwardFill},
                                 {"pad", MissingValues::ForwardFill},
                                 {"drop_row", MissingValues::DropRow}}),
          "What becomes of a row without this value.");
  prepare("fill_value", feature.fill_value, "<UNK>", text(), "The text that `fill_with_const` puts in.");
}

void declare_prompt(const Section& add, PromptConfig& prompt, const fs::path& folder) {
  add("template", prompt.text, "null", optional(text()),
      "The prompt, with `{column}` for a cell and `{{` and `}}` for braces. Without it, the input column is the "
      "prompt.");
  add("task", prompt.task, "null", optional(text()), "Fills `{__task__}`; alone, it selects Ludwig's task template.");
  add("no_input_template", prompt.no_input_template, "null", optional(text()),
      "Replaces `template` or `chat.user` in a row that has nothing in the columns which this one leaves out.");
  if (prompt.document_column) {
    add("text.column", *prompt.document_column, "text", name(),
        "Trains on the whole documents in this column. The feature lists may then be left out.");
  }
  if (!prompt.chat) return;
  add("chat.column", prompt.chat->column, "messages", name(),
      "Trains on the conversations in this column. The feature lists may then be left out.");
  add("chat.completion_column", prompt.chat->completion_column, "null", optional(name()),
      "The turns that follow those of `column`. Only these are then learned.");
  add("chat.user", prompt.chat->user, "null", optional(text()),
      "In place of `column`: the user's turn, with `{column}` for a cell.");
  add("chat.assistant", prompt.chat->assistant, "null", optional(text()),
      "The answer to it, likewise; `null` means the output feature.");
  add("chat.system", prompt.chat->system, "null", optional(text()), "The system prompt before them, likewise.");
  add("chat.template_file", prompt.chat->template_file, "null", optional(file_path(folder)),
      "A Jinja chat template, in place of the model's own.", kFree);
  add("chat.template_text", prompt.chat->template_text, "null", optional(text()),
      "The same as text. `template_file` comes first.", kFree);
  add("chat.template_kwargs", prompt.chat->template_kwargs, "null", variables(),
      "Variables for the chat template. A row's `chat_template_kwargs` override them.");
  add("chat.keep_reasoning", prompt.chat->keep_reasoning, "true", boolean(),
      "Keeps the reasoning that the chat template would leave out, between `<think>` and `</think>`.");
}

// Of the config, or of one of its datasets.
template <typename Layout>
void declare_layout(const Section& add, Layout& layout, const fs::path& folder) {
  if (layout.input_feature) declare_feature(add / "input_features.0", *layout.input_feature, /*output=*/false);
  if (layout.output_feature) declare_feature(add / "output_features.0", *layout.output_feature, /*output=*/true);
  declare_prompt(add / "prompt", layout.prompt, folder);
}

template <typename Layout>
void add_layout_sections(Layout& layout, const std::string& key,
                         const std::function<bool(const std::string&)>& wanted) {
  if (wanted(join_key(key, "input_features.0"))) layout.input_feature = FeatureConfig{};
  if (wanted(join_key(key, "output_features.0"))) layout.output_feature = FeatureConfig{};
  if (wanted(join_key(key, "prompt.chat"))) layout.prompt.chat = ChatConfig{};
  if (wanted(join_key(key, "prompt.text"))) layout.prompt.document_column.emplace();
}

void declare_dataset(const Section& add, DatasetConfig& dataset, const fs::path& folder) {
  const auto file_name = [&] { return dataset.path.empty() ? "" : fs::path(dataset.path[0]).filename().string(); };
  add("path", dataset.path, kRequired, file_paths(folder),
      "One source of a mixture, in place of `dataset`. It may have its own `prompt`, `input_features` and "
      "`output_features`.",
      kFree);
  add("name", dataset.name, "null", or_word(name(), "null", file_name),
      "What its held-out loss is reported as; `null` means the file's name.", kFree);
  add("weight", dataset.weight, "1", number(from(0), up_to(1000)),
      "How often its training rows are seen in an epoch. A fraction is a seeded draw, new each epoch.");
  add("sample_size", dataset.sample_size, "null", optional_count(), "This source's own `preprocessing.sample_size`.");
  declare_layout(add, dataset, folder);
}

void declare_preprocessing(const Section& add, PreprocessingConfig& data) {
  add("global_max_sequence_length", data.global_max_sequence_length, "null", optional_count(),
      "The most tokens in a row, never above the model's context length.");
  add("encoding", data.encoding, "null", optional(character_set()),
      "The character set of data files that are not UTF-8 and have no byte-order mark.", kFree);
  add("ignore_unread_columns", data.ignore_unread_columns, "false", boolean(),
      "Goes on when nothing reads a column such as `system` or `history`.", kFree);
  add("similar_labels", data.similar_labels, "refuse",
      choice<SimilarLabels>(
          {{"refuse", SimilarLabels::Refuse}, {"merge", SimilarLabels::Merge}, {"distinct", SimilarLabels::Distinct}}),
      "Whether labels such as `Yes` and `yes` are one class or two. `distinct` also keeps `1` apart from `1.0`.");
  add("allow_turns_as_text", data.allow_turns_as_text, "false", boolean(),
      "Learns an answer that is a list of turns as its JSON text.");
  add("drop_long_rows", data.drop_long_rows, "false", boolean(), "Drops the rows that would be truncated.");
  add("sample_ratio", data.sample_ratio, "1.0", number(above(0), up_to(1)),
      "Uses a random share of the rows, taken before splitting.");
  add("sample_size", data.sample_size, "null", optional_count(), "Uses this many random rows, taken before splitting.");
  add("split.type", data.split.type, "auto",
      choice<SplitType>({{"auto", SplitType::Auto},
                         {"random", SplitType::Random},
                         {"fixed", SplitType::Fixed},
                         {"stratify", SplitType::Stratify},
                         {"hash", SplitType::Hash},
                         {"datetime", SplitType::Datetime}}),
      "How `dataset` is divided. `auto` keeps its own splits, and is otherwise random.");
  add("split.probabilities", data.split.probabilities, "[0.7, 0.1, 0.2]", list_of<3>(number(from(0), up_to(1))),
      "The shares of training, validation and test rows, which add up to 1.");
  add("split.column", data.split.column, "split", name(),
      "The column that every type but `random` goes by. For `fixed`, it holds 0, 1 or 2.");
  add("split.seed", data.split.seed, "null", optional(integer(0, 0xFFFFFFFF)),
      "Seeds sampling and splitting; `null` means `random_seed`.");
  add("split.whole_documents", data.split.whole_documents, "false", boolean(),
      "Keeps each document in one split, even where a split then gets few rows or none.");
}

void declare_adapter(const Section& add, AdapterConfig& adapter, const fs::path& folder) {
  add.only("type", "lora", "The kind of adapter. The section is required.",
           {"adalora", "ia3", "adaption_prompt", "vera", "loha", "lokr", "fourierft", "boft", "tinylora", "c3a", "oft",
            "hra", "waveft", "ln_tuning", "vblora"});
  add("r", adapter.r, "8", integer(1, 4096), "LoRA's rank.");
  add("alpha", adapter.alpha, "null",
      or_word(number(above(0)), "null", [&] { return 2.0 * static_cast<double>(adapter.r); }),
      "The adapter is scaled by alpha / r; `null` means 2 r.");
  add("dropout", adapter.dropout, "0.05", number(from(0), below(1)), "Dropout on the adapter's input.");
  add("use_rslora", adapter.use_rslora, "false", boolean(), "Scales by alpha / sqrt(r) instead.");
  add("target_modules", adapter.target_modules, "null", target_modules(),
      "The projections to adapt, and perhaps `lm_head`; `null` means the family's usual ones, `q_proj` and `v_proj` "
      "for Llama.");
  add("use_dora", adapter.use_dora, "false", boolean(), "DoRA: also learns the length of each row of the weight.");
  add("rank_pattern", adapter.rank_pattern, "null", module_patterns(integer(1, 4096)), "Another `r` for some modules.");
  add("alpha_pattern", adapter.alpha_pattern, "null", module_patterns(number(above(0))),
      "Another `alpha` for some modules.");
  add("modules_to_save", adapter.modules_to_save, "null", saved_modules(),
      "Trains these whole. A tied pair becomes untied.");
  add("trainable_token_indices", adapter.trainable_token_indices, "null", any_list_of(integer(0)),
      "Trains these tokens' rows of the embedding and the head.");
  add("init_lora_weights", adapter.init, "default",
      choice<LoraInit>({{"default", LoraInit::Default},
                        {"true", LoraInit::Default},
                        {"gaussian", LoraInit::Gaussian},
                        {"pissa", LoraInit::Pissa},
                        {"loftq", LoraInit::LoftQ}},
                       {"eva", "olora", "corda", "orthogonal"}),
      "How the adapter is initialised: with B zero, by PiSSA or by LoftQ.");
  add("loftq_config.loftq_bits", adapter.loftq_bits, "4", bit_widths(),
      "For `loftq` without a `quantization` section: the base's bits.");
  add("loftq_config.loftq_iter", adapter.loftq_iter, "1", integer(1, 100), "For `loftq`: rounds of quantising.");
  add("pretrained_adapter_weights", adapter.pretrained_adapter_weights, "null", optional(folder_or_hub_id(folder)),
      "A PEFT adapter to train further. Its own config replaces the keys above.", kFree);
  add("loraplus_lr_ratio", adapter.loraplus_lr_ratio, "null", optional(number(above(0))),
      "LoRA+: B learns this many times as fast as A.");
  add("postprocessor.merge_adapter_into_base_model", adapter.merge_into_base, "false", boolean(),
      "Ends by writing the merged model to `model/model_weights`; the adapter goes to `model/adapter`.");
}

void declare_model_parameters(const Section& add, ModelParameters& model) {
  add("rope_scaling.rope_type", model.rope_type, "null", words({"null", "linear", "dynamic", "yarn"}),
      "Replaces the RoPE scaling of the model's `config.json`. Also spelled `type`.");
  add("rope_scaling.factor", model.rope_factor, "1.0", number(from(1), up_to(1024)), "Stretches the context by this.");
  add("new_tokens", model.new_tokens, "null", any_list_of(name()),
      "[Special tokens to add](models.md#new-tokens), whose rows of the embedding and the head are trained.");
  add("neftune_noise_alpha", model.neftune_noise_alpha, "0", number(from(0)),
      "NEFTune: adds uniform noise within alpha / sqrt(row length × hidden size) to the embeddings in training.");
}

void declare_quantization(const Section& add, QuantizationConfig& quantization) {
  add("bits", quantization.bits, "4", bit_widths(),
      "Bits per frozen weight. Without the section, the base is not quantised.");
  add("bnb_4bit_quant_type", quantization.quant_type, "nf4", quant_types(), "The 4-bit code.");
  add("bnb_4bit_use_double_quant", quantization.double_quant, "true", boolean(), "Quantises the blocks' scales too.");
  add("bnb_4bit_compute_dtype", quantization.compute_dtype, "auto", precisions(false),
      "What `trainer.precision: auto` means on a GPU.", kFree);
}

void declare_backend(const Section& add, BackendConfig& backend) {
  add("type", backend.type, "local", backends(),
      "`local` copies the model to every GPU; `fsdp` shards the frozen base; `pipeline` splits the layers.", kFree);
  add("device_map", backend.device_map, "balanced", device_map(), "For `pipeline`: where the layers go.", kFree);
  add("max_memory", backend.max_memory, "null", device_memory(), "For `pipeline`: each device's memory cap.", kFree);
}

void declare_objective(const Section& add, TrainerConfig& trainer) {
  using enum TrainerType;
  add("type", trainer.type, "finetune", trainer_types(), "What is learned: see [objectives.md](objectives.md).");
  PreferenceConfig& own = trainer.preference;
  const Kind<double> positive = number(above(0));
  add.of(trainer, {Dpo, Simpo, Orpo, Kto, Reward})("rejected_column", own.rejected_column, "rejected", name(),
                                                   "For preferences: the column of the worse answer.");
  const Section dpo = add.of(trainer, {Dpo});
  dpo("dpo_beta", own.dpo_beta, "0.1", positive,
      "A higher one keeps the model nearer the reference. `beta` names the type's own, here and below.");
  dpo("dpo_label_smoothing", own.dpo_label_smoothing, "0.0", number(from(0), below(0.5)),
      "The share of pairs that are taken to be the wrong way round.");
  dpo("dpo_loss_type", own.ipo, "sigmoid", choice<bool>({{"sigmoid", false}, {"ipo", true}}), "DPO's loss, or IPO's.");
  const Section simpo = add.of(trainer, {Simpo});
  simpo("simpo_beta", own.simpo_beta, "2.0", positive, "Scales an answer's mean log-probability.");
  simpo("simpo_gamma", own.simpo_gamma, "0.5", number(from(0)), "The margin to reach.");
  add.of(trainer, {Orpo})("orpo_beta", own.orpo_beta, "0.1", number(from(0)), "The weight of the odds ratio's term.");
  const Section kto = add.of(trainer, {Kto});
  kto("kto_beta", own.kto_beta, "0.1", positive, "As `dpo_beta`.");
  kto("desirable_weight", own.desirable_weight, "1.0", number(from(0)), "For `kto`: the weight of a good answer.");
  kto("undesirable_weight", own.undesirable_weight, "1.0", number(from(0)), "And of a bad one.");
  kto("label_column", own.label_column, "label", name(), "For `kto`: the column that says whether an answer is good.");
  add.of(trainer, {Reward})(
      "margin_column", own.margin_column, "margin", optional(name()),
      "For `reward`: the column, if the data has it, of how far the chosen answer should score above the other.");
  const Section paired = add.of(trainer, {Dpo, Simpo, Orpo});
  paired("sft_weight", own.sft_weight, "0.0", number(from(0)),
         "Adds the supervised loss on the chosen answers, times this. `orpo` has it once already.");
  paired("sft_average", own.sft_by_answer, "token", choice<bool>({{"token", false}, {"answer", true}}),
         "Whether every token or every answer counts equally in that loss.");
  add.of(trainer, {Dpo, Kto})("reference", own.base_is_reference, "start",
                              choice<bool>({{"start", false}, {"base", true}}),
                              "The model as the run began, or the base without `pretrained_adapter_weights`.");
}

void declare_reward(const Section& add, RewardConfig& reward, const fs::path& folder) {
  using enum RewardType;
  add("type", reward.type, "exact_match",
      choice<RewardType>({{"exact_match", ExactMatch},
                          {"number", Number},
                          {"regex", Regex},
                          {"json", Json},
                          {"length", Length},
                          {"model", Model}}),
      "For `grpo` and `ppo`: one of the [rewards](objectives.md#rewards), which are summed.");
  add("weight", reward.weight, "1.0", number(from(-1e6), up_to(1e6)), "Multiplies it.");
  add("pattern", reward.pattern, "null", optional(text()), "For `regex`: what is to be found in the answer.");
  add("keys", reward.keys, "null", name_list(), "For `json`: keys that the answer must have.");
  add("target", reward.target, "null", optional_count(), "For `length`: the tokens to aim for.");
  add("path", reward.path, "null", optional(file_path(folder)), "For `model`: a reward run's directory.", kFree);
}

void declare_reinforcement(const Section& add, TrainerConfig& trainer, const fs::path& folder) {
  ReinforcementConfig& own = trainer.reinforcement;
  const Kind<double> share = number(from(0), up_to(1));
  const Section grpo = add.of(trainer, {TrainerType::Grpo});
  grpo("grpo_num_generations", own.generations, "4", integer(2, 1024), "The answers that are sampled for each prompt.");
  grpo("grpo_beta", own.grpo.beta, "0.04", number(from(0)), "The weight of the KL divergence from the reference.");
  grpo("grpo_epsilon", own.grpo.epsilon, "0.2", share, "A token's probability ratio is clipped to within this of 1.");
  grpo("grpo_iterations", own.grpo.iterations, "1", integer(1, 1000), "Updates on each sampled batch.");
  const Section ppo = add.of(trainer, {TrainerType::Ppo});
  ppo("ppo_beta", own.ppo.beta, "0.05", number(from(0)), "As `grpo_beta`, but in each token's reward.");
  ppo("ppo_epsilon", own.ppo.epsilon, "0.2", share, "As `grpo_epsilon`. It also clips how far a value moves.");
  ppo("ppo_iterations", own.ppo.iterations, "4", integer(1, 1000), "Updates on each sampled batch.");
  ppo("ppo_gamma", own.gamma, "1.0", share, "The discount for each token.");
  ppo("ppo_lambda", own.lambda, "0.95", share, "The generalised advantage estimate's λ.");
  ppo("ppo_value_weight", own.value_weight, "0.1", number(from(0)), "The weight of the value head's loss.");
  for (size_t index = 0; index < own.rewards.size(); ++index) {
    declare_reward((add / "rewards" / std::to_string(index)).of(trainer, {TrainerType::Grpo, TrainerType::Ppo}),
                   own.rewards[index], folder);
  }
}

void declare_loop(const Section& add, TrainerConfig& trainer) {
  add("learning_rate", trainer.learning_rate, "0.001", or_word(number(from(0), up_to(1)), "auto", [] { return 1e-4; }),
      "The peak rate; `auto` means 0.0001.");
  add("learning_rate_scaling", trainer.learning_rate_scaling, "constant",
      choice<RateScaling>(
          {{"constant", RateScaling::Constant}, {"sqrt", RateScaling::Sqrt}, {"linear", RateScaling::Linear}}),
      "How the rate grows with the number of data-parallel ranks.");
  add("epochs", trainer.epochs, "100", integer(1), "Passes over the training rows.", kFree);
  add("train_steps", trainer.train_steps, "null", optional_count(), "Batches to train on, in place of `epochs`.",
      kFree);
  add("max_updates", trainer.max_updates, "null", optional_count(),
      "Updates to make, in place of `epochs` and `train_steps`: Hugging Face's `max_steps`.", kFree);
  add("batch_size", trainer.batch_size, "1", auto_count(),
      "Rows in a batch, on each rank. It sets how many rows an optimizer update has, but not the memory in use.");
  add("gradient_accumulation_steps", trainer.gradient_accumulation_steps, "auto", auto_count(),
      "Batches in an update.");
  add("effective_batch_size", trainer.effective_batch_size, "auto", auto_count(),
      "Rows in an optimizer update, over all ranks.");
  add("should_shuffle", trainer.should_shuffle, "true", boolean(), "Shuffles the training rows every epoch.");
  add("group_by_prefix", trainer.group_by_prefix, "false", boolean(),
      "Shuffles rows that share a long prefix as a group, so that they meet in one update and it is computed once.");
}

void declare_evaluation(const Section& add, TrainerConfig& trainer) {
  add("steps_per_checkpoint", trainer.steps_per_checkpoint, "0", integer(0),
      "Batches between evaluations; 0 leaves it to the next key.");
  add("checkpoints_per_epoch", trainer.checkpoints_per_epoch, "0", integer(0), "Evaluations in an epoch; 0 means one.");
  add("validation_metric", trainer.validation_metric, "loss",
      choice<std::string>({{"loss", "loss"},
                           {"null", "loss"},
                           {"perplexity", "loss"},
                           {"next_token_perplexity", "loss"},
                           {"accuracy", "accuracy"},
                           {"f1_macro", "f1_macro"},
                           {"f1", "f1_macro"},
                           {"preference_accuracy", "preference_accuracy"},
                           {"reward", "reward"}}),
      "What chooses the best adapter, on the validation rows.");
  add("early_stop", trainer.early_stop, "5", integer(-1),
      "Stops after this many evaluations without a better `validation_metric`; -1 or 0 never stops.");
  add("eval_steps", trainer.eval_steps, "null", optional_count(), "The most batches in one evaluation.");
  add("eval_batch_size", trainer.eval_batch_size, "2", auto_count(), "Rows in each batch that `eval_steps` counts.");
  add("evaluate_training_set", trainer.evaluate_training_set, "false", boolean(), "Evaluates the training rows too.",
      kFree);
  add("skip_all_evaluation", trainer.skip_all_evaluation, "false", boolean(),
      "Evaluates nothing, and keeps the last adapter in place of the best.");
  add("sample_answers", trainer.sample_answers, "0", integer(0),
      "Ends by answering this many held-out prompts, without and with the adapter.", kFree);
}

void declare_engine(const Section& add, TrainerConfig& trainer) {
  add("use_gpu", trainer.use_gpu, "null", optional(boolean()),
      "`true` demands a GPU and `false` the CPU. `--device` overrides it.", kFree);
  add("precision", trainer.precision, "auto", precisions(true),
      "The dtype of the matmuls. `auto` is float32 on a CPU; else `bnb_4bit_compute_dtype` if given; else bfloat16, or "
      "float16 where the GPU lacks it.",
      kFree);
  add("initial_loss_scale", trainer.initial_loss_scale, "65536", number(above(0), up_to(1e38)),
      "Where float16's dynamic loss scale starts.", kFree);
  add("memory_limit", trainer.memory_limit, "null", optional(byte_size()),
      "Bytes reserved on each device, without the CUDA context; `null` means what is free.", kFree);
  add("memory_fraction", trainer.memory_fraction, "null", optional(number(above(0), up_to(1))),
      "The same as a share of the device's memory. The lower of the two holds.", kFree);
  add("recompute", trainer.recompute, "auto", recompute_modes(),
      "Gradient checkpointing: what the backward pass computes again, or fetches from host memory.", kFree);
  add("enable_gradient_checkpointing", trainer.enable_gradient_checkpointing, "false", boolean(),
      "Ludwig's way to ask for recomputation, heeded when `recompute` is `auto`.", kFree);
  add("pass_tokens", trainer.pass_tokens, "auto", auto_count(),
      "The most tokens in one forward and backward pass (a micro-batch), on each rank.", kFree);
  add("share_prefix", trainer.share_prefix, "true", boolean(),
      "Computes each prefix that rows of an update share once per pass, not once per row.", kFree);
  add("portable_attention", trainer.portable_attention, "false", boolean(), "Uses a T4's attention on any GPU.", kFree);
  add("kernels", trainer.plain_kernels, "auto", choice<bool>({{"auto", false}, {"plain", true}}),
      "`plain` runs LibTorch's own ops in place of our kernels: slow, for a GPU that fails the self-check.", kFree);
  add("deterministic", trainer.deterministic, "false", boolean(),
      "Makes a GPU run repeat bit for bit. CPU runs always do.", kFree);
}

void declare_optimizer(const Section& add, OptimizerConfig& optimizer) {
  add("type", optimizer.type, "adam",
      choice<OptimizerType>({{"adam", OptimizerType::Adam},
                             {"adamw", OptimizerType::AdamW},
                             {"sgd", OptimizerType::Sgd},
                             {"lion", OptimizerType::Lion}},
                            {"adadelta", "adagrad", "adamax", "nadam", "rmsprop", "lamb", "lars", "lbfgs", "radam",
                             "adafactor", "schedule_free_adamw", "muon", "soap"}),
      "The optimizer. Paged and 8-bit names run as their plain forms.");
  add("betas", optimizer.betas, "[0.9, 0.999]", list_of<2>(number(from(0), below(1))),
      "The decay rates of Adam's two moments.");
  add("eps", optimizer.eps, "1e-8", number(above(0)), "Added to the denominator.");
  add("weight_decay", optimizer.weight_decay, "0.0", number(from(0)),
      "Added to the gradient by `adam` and `sgd`, and taken from the weights by `adamw` and `lion`.");
  add("momentum", optimizer.momentum, "0.0", number(from(0), below(1)), "For `sgd`: the decay of the velocity.");
  add("dampening", optimizer.dampening, "0.0", number(from(0), up_to(1)),
      "For `sgd`: the share of each gradient that the velocity leaves out.");
  add("nesterov", optimizer.nesterov, "false", boolean(), "For `sgd`: Nesterov's momentum.");
}

void declare_clipping(const Section& add, ClippingConfig& clipping) {
  const auto limit = optional(number(above(0)));
  add("clipglobalnorm", clipping.clipglobalnorm, "0.5", limit,
      "The largest norm of the whole gradient. `gradient_clipping: null` turns all clipping off.");
  add("clipnorm", clipping.clipnorm, "null", limit, "A second limit on that norm.");
  add("clipvalue", clipping.clipvalue, "null", limit, "The largest magnitude of any one value, applied last.");
}

void declare_schedule(const Section& add, SchedulerConfig& schedule) {
  add("warmup_fraction", schedule.warmup_fraction, "0.0", number(from(0), up_to(1)),
      "The share of the run over which the rate rises from 0.");
  add("warmup_evaluations", schedule.warmup_evaluations, "0", number(from(0)), "The same in evaluation intervals.");
  add("warmup_updates", schedule.warmup_updates, "0", integer(0),
      "The same in updates: Hugging Face's `warmup_steps`. The longest of the three holds.");
  add("max_warmup_updates", schedule.max_warmup_updates, "null", optional_count(), "A cap on the warm-up.");
  add("warmup_rounding", schedule.warmup_rounding, "auto",
      choice<WarmupRounding>(
          {{"auto", WarmupRounding::Auto}, {"up", WarmupRounding::Up}, {"down", WarmupRounding::Down}}),
      "Rounds the warm-up to whole updates: `up` as in Transformers, or `down` as in Axolotl, where 1 becomes 2. "
      "`auto` rounds up for `cosine_once`, and else not at all, as in Ludwig.");
  add("decay", schedule.decay, "null",
      choice<Decay>({{"null", Decay::None},
                     {"false", Decay::None},
                     {"linear", Decay::Linear},
                     {"cosine", Decay::Cosine},
                     {"cosine_once", Decay::CosineOnce},
                     {"exponential", Decay::Exponential},
                     {"true", Decay::Exponential},
                     {"one_cycle", Decay::OneCycle},
                     {"inverse_sqrt", Decay::InverseSqrt},
                     {"inverse_sqrt_from_peak", Decay::InverseSqrtFromPeak},
                     {"polynomial", Decay::Polynomial},
                     {"wsd", Decay::WarmupStableDecay}}),
      "How the rate falls after the warm-up. `cosine` restarts every `t_0` batches; `cosine_once` is Hugging Face's "
      "`cosine`, and falls over the whole run. `inverse_sqrt_from_peak` is Hugging Face's `inverse_sqrt`. `one_cycle` "
      "and `wsd` have a warm-up of their own.");
  add("decay_rate", schedule.decay_rate, "0.96", number(from(0), up_to(1)), "For `exponential`: the factor.");
  add("decay_steps", schedule.decay_steps, "10000", integer(1), "For `exponential`: batches for each factor.");
  add("staircase", schedule.staircase, "false", boolean(), "For `exponential`: falls in whole factors.");
  add("t_0", schedule.t_0, "null", optional_count(),
      "For `cosine`: batches in the first period; `null` means one evaluation interval.");
  add("t_mult", schedule.t_mult, "1", integer(1), "For `cosine`: each period is this many times the last.");
  add("eta_min", schedule.eta_min, "0.0", number(from(0), up_to(1)),
      "For `cosine` and `cosine_once`: the lowest rate.");
  const Kind<double> share = number(from(0), up_to(1));
  add("max_lr", schedule.max_lr, "null", optional(share), "For `one_cycle`: the peak, in place of `learning_rate`.");
  add("pct_start", schedule.pct_start, "0.3", share, "For `one_cycle`: the share of the run over which it rises.");
  add("div_factor", schedule.div_factor, "25.0", number(above(0)), "For `one_cycle`: the peak over the first rate.");
  add("final_div_factor", schedule.final_div_factor, "10000.0", number(above(0)),
      "For `one_cycle`: the first rate over the last.");
  add("inverse_sqrt_warmup_steps", schedule.inverse_sqrt_warmup_steps, "4000", integer(1),
      "For `inverse_sqrt`: the rate is divided by the root of the batches done, or of this if it is more.");
  add("polynomial_power", schedule.polynomial_power, "1.0", number(above(0)), "For `polynomial`: the power.");
  add("polynomial_end_lr", schedule.polynomial_end_lr, "0.0", share,
      "For `polynomial`: the last rate, as a share of the peak.");
  add("wsd_warmup_fraction", schedule.wsd_warmup_fraction, "0.1", share, "For `wsd`: the share of the run that rises.");
  add("wsd_stable_fraction", schedule.wsd_stable_fraction, "0.8", share,
      "For `wsd`: the share that is flat. The rest falls to 0 on a half cosine.");
  add("reduce_on_plateau", schedule.reduce_on_plateau, "0", integer(0),
      "Cuts the rate up to this many times, when the loss stops falling.");
  add("reduce_on_plateau_patience", schedule.reduce_on_plateau_patience, "10", integer(0),
      "Evaluations without a gain that pass before a cut.");
  add("reduce_on_plateau_rate", schedule.reduce_on_plateau_rate, "0.1", share, "What a cut multiplies the rate by.");
  add("reduce_eval_split", schedule.reduce_eval_split, "training", words({"training", "validation", "test"}),
      "Whose loss decides a cut.");
}

void declare_generation(const Section& add, GenerationConfig& generation, OnResume on_resume) {
  add("max_new_tokens", generation.max_new_tokens, "null", optional_count(),
      "The longest response. `null` means the output's or else the rows' length cap, or half the context up to 4096.",
      on_resume);
  add("do_sample", generation.do_sample, "true", boolean(), "Samples; `false` takes the likeliest token.", on_resume);
  add("temperature", generation.temperature, "0.1", number(from(0)), "Divides the logits.", on_resume);
  add("top_k", generation.top_k, "50", integer(0), "Samples among this many tokens; 0 means all.", on_resume);
  add("top_p", generation.top_p, "1.0", number(from(0), up_to(1)), "Samples within this much probability.", on_resume);
  add("repetition_penalty", generation.repetition_penalty, "1.0", number(above(0)),
      "Above 1, makes tokens already seen less likely.", on_resume);
}

}  // namespace

std::vector<Setting> settings_of(Config& config, const fs::path& folder) {
  std::vector<Setting> settings;
  const Section top(settings);
  declare_sources(top, config, folder);
  declare_layout(top, config, folder);
  for (size_t index = 0; index < config.datasets.size(); ++index) {
    declare_dataset(top / "datasets" / std::to_string(index), config.datasets[index], folder);
  }
  declare_preprocessing(top / "preprocessing", config.preprocessing);
  declare_adapter(top / "adapter", config.adapter, folder);
  if (config.quantization) declare_quantization(top / "quantization", *config.quantization);
  declare_model_parameters(top / "model_parameters", config.model_parameters);
  declare_backend(top / "backend", config.backend);
  declare_objective(top / "trainer", config.trainer);
  declare_reinforcement(top / "trainer", config.trainer, folder);
  declare_loop(top / "trainer", config.trainer);
  declare_evaluation(top / "trainer", config.trainer);
  declare_engine(top / "trainer", config.trainer);
  declare_optimizer(top / "trainer.optimizer", config.trainer.optimizer);
  declare_clipping(top / "trainer.gradient_clipping", config.trainer.gradient_clipping);
  declare_schedule(top / "trainer.learning_rate_scheduler", config.trainer.learning_rate_scheduler);
  declare_generation(top / "generation", config.generation, config.trainer.samples_answers() ? OnResume::Fixed : kFree);
  return settings;
}

void add_sections(Config& config, const std::function<bool(const std::string&)>& wanted) {
  add_layout_sections(config, "", wanted);
  for (std::string key; wanted(key = "datasets." + std::to_string(config.datasets.size()));) {
    add_layout_sections(config.datasets.emplace_back(), key, wanted);
  }
  std::vector<RewardConfig>& rewards = config.trainer.reinforcement.rewards;
  while (wanted("trainer.rewards." + std::to_string(rewards.size()))) rewards.emplace_back();
  if (wanted("quantization")) config.quantization = QuantizationConfig{};
}

Config config_with_all_sections() {
  Config config{};
  add_sections(config, [](const std::string& key) { return !key.ends_with(".1"); });
  return config;
}

std::string name_of(TrainerType type) { return trainer_types().write(type); }
std::string name_of(Precision precision) { return precisions(true).write(precision); }
std::string name_of(Recompute recompute) { return recompute_modes().write(recompute); }
std::string name_of(BackendType backend) { return backends().write(backend); }
std::string name_of(QuantType type) { return quant_types().write(type); }

std::string describe_quantization(const std::optional<QuantizationConfig>& quantization) {
  if (!quantization) return "not quantised";
  return quantization->bits == 8 ? "int8" : name_of(quantization->quant_type);
}

}  // namespace finetune
