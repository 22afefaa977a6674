#include "config/settings.h"

#include "base/unicode.h"

namespace finetune {
namespace {

using namespace kinds;

constexpr const char* kRequired = "";

// A key that has several values in Ludwig and one value here, and so needs no field.
void declare_fixed(const Section& add, const char* key, const std::string& value, const char* help,
                   const std::vector<std::string>& unsupported) {
  const Kind<bool> kind = enumeration<bool>({value}, unsupported);
  add.settings.push_back({join_key(add.key, key), value, kind.description, help, false,
                          [kind](const Node& node) { return kind.read(node).has_value(); },
                          [value] { return OrderedJson(value); }, add.applies});
}

// Unsupported backends are read too, so that find_conflicts can name a replacement.
Kind<BackendType> backends() {
  std::vector<std::string> all;
  std::vector<std::string> supported;
  for (const BackendTraits& backend : kBackends) {
    all.emplace_back(backend.name);
    if (backend.supported) supported.emplace_back(backend.name);
  }
  Kind<BackendType> kind = enumeration<BackendType>(all);
  kind.description = enumeration<BackendType>(supported).description;
  return kind;
}

Kind<std::string> character_set() {
  return {"a name from `iconv -l`, such as `CP1250`", [](const Node& node) {
            return !node.text.empty() && is_charset(node.text) ? std::optional(node.text) : std::nullopt;
          }};
}

Kind<int64_t> bit_widths() {
  return {"`4` or `8`", [](const Node& node) {
            const std::optional<int64_t> bits = integer(4).read(node);
            return bits == 4 || bits == 8 ? bits : std::nullopt;
          }};
}

Kind<std::vector<std::string>> column_names() {
  return {"a name, or a list of names",
          [](const Node& node) { return read_each(node.is_list() ? node.children : std::vector{node}, name()); }};
}

Kind<QuantType> quant_types() { return enumeration<QuantType>({"nf4", "fp4"}); }

void declare_sources(const Section& add, Config& config, const fs::path& folder) {
  const Section changeable = add.changeable();
  const Kind<Paths> paths = file_paths(folder);
  declare_fixed(add, "model_type", "llm", "The kind of model.", {"ecd", "gbm"});
  changeable("base_model", config.base_model, kRequired, model_name(folder), "The pretrained model to fine-tune.");
  changeable("dataset", config.dataset, "null", paths, "The data, which `preprocessing.split` divides into sets.");
  changeable("training_set", config.training_set, "null", paths, "The training rows, in place of `dataset`.");
  changeable("validation_set", config.validation_set, "null", paths,
             "The validation rows. With this key or `test_set`, `dataset` is not split.");
  changeable("test_set", config.test_set, "null", paths, "The test rows.");
  add("random_seed", config.random_seed, "42", integer(0, 0xFFFFFFFF),
      "The seed for sampling, splitting, shuffling, the adapter's initialisation and dropout.");
}

void declare_feature(const Section& add, FeatureConfig& feature, bool output) {
  add("name", feature.name, kRequired, name(), "The feature's name.");
  std::vector<std::string> other_types = {"binary", "number", "sequence", "image", "audio"};
  if (output) {
    add("type", feature.category, "text", enumeration<bool>({"text", "category"}, other_types),
        "`category` trains a classifier: the column holds class labels, and every answer is one of the labels.");
  } else {
    other_types.emplace_back("category");
    declare_fixed(add, "type", "text", "The feature's type. Features of type `image` become `prompt.image_columns`.",
                  other_types);
  }
  add("column", feature.column, "null", or_word(name(), "null", [&] { return feature.name; }),
      "The feature's column in the data, or a nested field such as `meta.question`; `null` means `name`.");
  const Section prepare = add / "preprocessing";
  prepare("max_sequence_length", feature.max_sequence_length, "null", optional(integer(1)),
          output ? "The most tokens in the answer. A longer answer is truncated."
                 : "The most tokens in the prompt. The prompt's longest cells are truncated to fit.");
  prepare("lowercase", feature.lowercase, "false", boolean(), "Lower-cases the text before tokenising.");
  prepare("missing_value_strategy", feature.missing_value_strategy, "drop_row",
          enumeration<MissingValues>({"fill_with_const", "fill_with_mode", "bfill|backfill", "ffill|pad", "drop_row"}),
          "How a row with no value in this column is handled.");
  prepare("fill_value", feature.fill_value, "<UNK>", text(), "For `fill_with_const`: the text for a missing value.");
}

Kind<std::string> template_source(const fs::path& folder) {
  Kind<std::string> kind = or_word(model_name(folder), kChatMl, [] { return std::optional<std::string>(kChatMl); });
  kind.description = "`chatml`, or a model's folder or Hugging Face id";
  return kind;
}

void declare_chat(const Section& add, ChatConfig& chat, const fs::path& folder) {
  add("column", chat.column, "messages", name(),
      "Trains on the conversations in this column. The feature lists may then be left out.");
  add("completion_column", chat.completion_column, "null", optional(name()),
      "A column of turns that follow the turns in `column`. The loss then covers only these later turns.");
  add("user", chat.user, "null", optional(text()),
      "In place of `column`: a template for the user's turn, with `{column}` for a cell.");
  add("assistant", chat.assistant, "null", optional(text()),
      "With `user`: a template for the assistant's answer; `null` means the output feature.");
  add("system", chat.system, "null", optional(text()), "With `user`: a template for the system prompt.");
  add.changeable()("template_file", chat.template_file, "null", optional(file_path(folder)),
                   "A file with a Jinja chat template, which replaces the model's chat template.");
  add.changeable()("template_text", chat.template_text, "null", optional(text()),
                   "A Jinja chat template as text. `template_file` takes precedence.");
  add.changeable()("template_from", chat.template_from, "null", optional(template_source(folder)),
                   "Takes [the chat template](conversations.md#teaching-a-base-model-to-chat) from elsewhere.");
  add("template_kwargs", chat.template_kwargs, "null", variables(),
      "Variables for the chat template. A row's `chat_template_kwargs` column overrides them.");
  add("keep_reasoning", chat.keep_reasoning, "true", boolean(),
      "Keeps the reasoning between `<think>` and `</think>` where the chat template would drop it.");
}

// The features and the prompt. `Layout` is a Config or a DatasetConfig.
template <typename Layout>
void declare_layout(const Section& add, Layout& layout, const fs::path& folder) {
  if (layout.input_feature) declare_feature(add / "input_features.0", *layout.input_feature, /*output=*/false);
  if (layout.output_feature) declare_feature(add / "output_features.0", *layout.output_feature, /*output=*/true);
  PromptConfig& prompt = layout.prompt;
  add("prompt.template", prompt.text, "null", optional(text()),
      "The prompt, with `{column}` for a cell and `{{` and `}}` for braces; `null` means the input column alone.");
  add("prompt.task", prompt.task, "null", optional(text()),
      "The text for `{__task__}` in `template`. Without a `template`, Ludwig's task template is used.");
  add("prompt.no_input_template", prompt.no_input_template, "null", optional(text()),
      "A shorter `template` or `chat.user`, for rows where the columns that the shorter form leaves out are empty.");
  add("prompt.image_columns", prompt.image_columns, "auto", optional(column_names(), "auto"),
      "The columns of [pictures](vision.md#data). `auto` reads `images` or `image` beside a column of conversations.");
  if (prompt.document_column) {
    add("prompt.text.column", *prompt.document_column, "text", name(),
        "Trains on the whole documents in this column. The feature lists may then be left out.");
  }
  if (prompt.chat) declare_chat(add / "prompt.chat", *prompt.chat, folder);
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
  add.changeable()("path", dataset.path, kRequired, file_paths(folder),
                   "One dataset of a mixture, in place of `dataset`. Each entry may have its own `prompt`, "
                   "`input_features` and `output_features`.");
  add.changeable()("name", dataset.name, "null", or_word(name(), "null", file_name),
                   "The name under which the dataset's held-out loss is reported; `null` means the file's name.");
  add("weight", dataset.weight, "1", number(from(0), up_to(1000)),
      "How often an epoch sees the dataset's training rows. A fraction is a seeded sample, drawn anew each epoch.");
  add("sample_size", dataset.sample_size, "null", optional(integer(1)), "This dataset's `preprocessing.sample_size`.");
  declare_layout(add, dataset, folder);
}

Kind<std::string> processor_settings() {
  Kind<std::string> kind = variables();
  kind.description = "a map such as `{do_image_splitting: false}`, or `null`";
  return kind;
}

void declare_preprocessing(const Section& add, PreprocessingConfig& data) {
  add("global_max_sequence_length", data.global_max_sequence_length, "null", optional(integer(1)),
      "The most tokens in a row, prompt and answer together. The model's context length is always a limit.");
  add.changeable()("encoding", data.encoding, "null", optional(character_set()),
                   "The character set of data files that are not UTF-8 and have no byte-order mark.");
  add.changeable()("ignore_unread_columns", data.ignore_unread_columns, "false", boolean(),
                   "Trains even if the data has a column such as `system` or `history` that the config does not use.");
  add("similar_labels", data.similar_labels, "refuse", enumeration<SimilarLabels>({"refuse", "merge", "distinct"}),
      "Whether labels such as `Yes` and `yes` are an error, one class or two. `distinct` also tells `1` from `1.0`.");
  add("allow_turns_as_text", data.allow_turns_as_text, "false", boolean(),
      "Accepts an answer that is a list of chat turns, and trains on the list's JSON text.");
  add("drop_long_rows", data.drop_long_rows, "false", boolean(), "Drops the rows that would be truncated.");
  add("image_processor_kwargs", data.image_processor_kwargs, "null", processor_settings(),
      "Replaces settings of the model's image processor, which decide [how many tokens a picture "
      "takes](vision.md#size).");
  add.changeable()("image_cache_size", data.image_cache_size, "50GiB", byte_size(),
                   "The most disk space for [the pictures' features](vision.md#the-tower).");
  add("sample_ratio", data.sample_ratio, "1.0", number(above(0), up_to(1)),
      "The fraction of the rows to use, sampled at random before splitting.");
  add("sample_size", data.sample_size, "null", optional(integer(1)),
      "The number of rows to use, sampled at random before splitting.");
  add("split.type", data.split.type, "auto",
      enumeration<SplitType>({"auto", "random", "fixed", "stratify", "hash", "datetime"}),
      "How `dataset` is split. `auto` keeps the dataset's own splits if there are any, and is otherwise `random`.");
  add("split.probabilities", data.split.probabilities, "[0.7, 0.1, 0.2]", list_of<3>(number(from(0), up_to(1))),
      "The fractions of training, validation and test rows, which add up to 1.");
  add("split.column", data.split.column, "split", name(),
      "The column to split by, for every type but `random`. For `fixed`, the column holds 0, 1 or 2.");
  add("split.seed", data.split.seed, "null", optional(integer(0, 0xFFFFFFFF)),
      "The seed for sampling and splitting; `null` means `random_seed`.");
  add("split.whole_documents", data.split.whole_documents, "false", boolean(),
      "Keeps each document in one split, even if a split then gets few rows or none.");
}

void declare_adapter(const Section& add, AdapterConfig& adapter, const fs::path& folder) {
  declare_fixed(add, "type", "lora", "The kind of adapter. The `adapter` section is required.",
                {"adalora", "ia3", "adaption_prompt", "vera", "loha", "lokr", "fourierft", "boft", "tinylora", "c3a",
                 "oft", "hra", "waveft", "ln_tuning", "vblora"});
  add("r", adapter.r, "8", integer(1, 4096), "LoRA's rank.");
  add("alpha", adapter.alpha, "null",
      or_word(number(above(0)), "null", [&] { return 2.0 * static_cast<double>(adapter.r); }),
      "PEFT's `lora_alpha`: the adapter's output is scaled by alpha / r. `null` means 2 × r.");
  add("dropout", adapter.dropout, "0.05", number(from(0), below(1)), "The dropout probability of the adapter's input.");
  add("use_rslora", adapter.use_rslora, "false", boolean(), "rsLoRA: scales the adapter's output by alpha / sqrt(r).");
  add("target_modules", adapter.target_modules, "null", target_modules(),
      "The linear layers to adapt, which may include `lm_head`; `null` means the model family's default, such as "
      "`q_proj` and `v_proj` for Llama.");
  add("target_parameters", adapter.target_parameters, "null", target_parameters(),
      "The weights to adapt that are not linear layers: a mixture of experts' `experts.gate_up_proj` and "
      "`experts.down_proj`, and its router. With these, `dropout` defaults to 0.");
  add("use_dora", adapter.use_dora, "false", boolean(), "DoRA: also learns a magnitude for each row of a weight.");
  add("rank_pattern", adapter.rank_pattern, "null", module_patterns(integer(1, 4096)),
      "Overrides `r` for the modules that match.");
  add("alpha_pattern", adapter.alpha_pattern, "null", module_patterns(number(above(0))),
      "Overrides `alpha` for the modules that match.");
  add("modules_to_save", adapter.modules_to_save, "null", saved_modules(),
      "The modules to train in full and save with the adapter. A tied embedding and head become untied.");
  add("trainable_token_indices", adapter.trainable_token_indices, "null", any_list_of(integer(0)),
      "The ids of tokens whose rows of the embedding and the head are trained.");
  add("init_lora_weights", adapter.init, "default",
      enumeration<LoraInit>({"default|true", "gaussian", "pissa", "loftq"}, {"eva", "olora", "corda", "orthogonal"}),
      "How the adapter is initialised, as in PEFT. `default` and `gaussian` start with B at zero.");
  add("loftq_config.loftq_bits", adapter.loftq_bits, "4", bit_widths(),
      "For `loftq` without a `quantization` section: the bits that the base is quantised to.");
  add("loftq_config.loftq_iter", adapter.loftq_iter, "1", integer(1, 100), "For `loftq`: the number of iterations.");
  add.changeable()("pretrained_adapter_weights", adapter.pretrained_adapter_weights, "null",
                   optional(folder_or_hub_id(folder)),
                   "A PEFT adapter to [train further](training.md#going-on-from-a-run). The keys above then default to "
                   "the adapter's own.");
  add("loraplus_lr_ratio", adapter.loraplus_lr_ratio, "null", optional(number(above(0))),
      "LoRA+: the learning rate of B as a multiple of the learning rate of A.");
  add("postprocessor.merge_adapter_into_base_model", adapter.merge_into_base, "false", boolean(),
      "After training, writes the merged model to `model/model_weights`; the adapter goes to `model/adapter`.");
}

void declare_quantization(const Section& add, QuantizationConfig& quantization) {
  add("bits", quantization.bits, "4", bit_widths(),
      "The bits for each frozen weight. Without a `quantization` section, the base is not quantised.");
  add("bnb_4bit_quant_type", quantization.quant_type, "nf4", quant_types(), "The 4-bit data type.");
  add("bnb_4bit_use_double_quant", quantization.double_quant, "true", boolean(), "Quantises the blocks' scales too.");
  add.changeable()("bnb_4bit_compute_dtype", quantization.compute_dtype, "auto", precisions(false),
                   "The dtype of the matmuls on a GPU, when `trainer.precision` is `auto`.");
}

void declare_model_parameters(const Section& add, ModelParameters& model) {
  add("rope_scaling.rope_type", model.rope_type, "null",
      choice<std::string>({{"null", ""}, {"linear", "linear"}, {"dynamic", "dynamic"}, {"yarn", "yarn"}}),
      "Replaces the RoPE scaling in the model's `config.json`. The key may also be spelled `type`.");
  add("rope_scaling.factor", model.rope_factor, "1.0", number(from(1), up_to(1024)),
      "The factor by which RoPE scaling extends the context length.");
  add("new_tokens", model.new_tokens, "null", any_list_of(name()),
      "[Special tokens to add](models.md#new-tokens), whose rows of the embedding and the head are trained.");
  add("neftune_noise_alpha", model.neftune_noise_alpha, "0", number(from(0)),
      "NEFTune: adds uniform noise within alpha / sqrt(row length × hidden size) to the embeddings in training.");
}

void declare_backend(const Section& add, BackendConfig& backend) {
  add("type", backend.type, "local", backends(),
      "`local` copies the model to every GPU; `fsdp` shards the frozen base; `pipeline` gives each GPU some layers.");
  add("replicas", backend.replicas, "1", integer(1, 1 << 20),
      "For `fsdp` and `pipeline`: divides the ranks into that many [data-parallel groups](distributed.md#replicas), "
      "each with a whole model.");
  add("device_map", backend.device_map, "balanced", device_map(),
      "For `pipeline`: the layers on each device of a replica.");
  add("max_memory", backend.max_memory, "null", device_memory(),
      "For `pipeline`: the memory limit of each device of a replica.");
}

void declare_generation(const Section& add, GenerationConfig& generation) {
  add("max_new_tokens", generation.max_new_tokens, "null", optional(integer(1)),
      "The most tokens in a generated answer. `null` means the output feature's `max_sequence_length`, else "
      "`global_max_sequence_length`, else half the context length up to 4096.");
  add("do_sample", generation.do_sample, "true", boolean(), "Samples each token; `false` decodes greedily.");
  add("temperature", generation.temperature, "0.1", number(from(0)), "The logits are divided by this before sampling.");
  add("top_k", generation.top_k, "50", integer(0), "Samples among this many of the likeliest tokens; 0 means all.");
  add("top_p", generation.top_p, "1.0", number(from(0), up_to(1)),
      "Samples among the likeliest tokens whose probabilities add up to this.");
  add("repetition_penalty", generation.repetition_penalty, "1.0", number(above(0)),
      "A value above 1 makes the tokens that have already occurred less likely.");
}

}  // namespace

std::vector<Setting> settings_of(Config& config, const fs::path& folder) {
  std::vector<Setting> settings;
  const Section top{settings};
  declare_sources(top, config, folder);
  declare_layout(top, config, folder);
  for (size_t index = 0; index < config.datasets.size(); ++index)
    declare_dataset(top / "datasets" / std::to_string(index), config.datasets[index], folder);
  declare_preprocessing(top / "preprocessing", config.preprocessing);
  declare_adapter(top / "adapter", config.adapter, folder);
  if (config.quantization) declare_quantization(top / "quantization", *config.quantization);
  declare_model_parameters(top / "model_parameters", config.model_parameters);
  declare_backend(top.changeable() / "backend", config.backend);
  declare_trainer(top / "trainer", config.trainer, folder);
  declare_generation((config.trainer.samples_answers() ? top : top.changeable()) / "generation", config.generation);
  return settings;
}

void add_sections(Config& config, const std::function<bool(const std::string&)>& wanted) {
  add_layout_sections(config, "", wanted);
  for (std::string key; wanted(key = "datasets." + std::to_string(config.datasets.size()));)
    add_layout_sections(config.datasets.emplace_back(), key, wanted);
  std::vector<RewardConfig>& rewards = config.trainer.reinforcement.rewards;
  while (wanted("trainer.rewards." + std::to_string(rewards.size()))) rewards.emplace_back();
  if (wanted("quantization")) config.quantization = QuantizationConfig{};
}

Config config_with_all_sections() {
  Config config{};
  add_sections(config, [](const std::string& key) { return !key.ends_with(".1"); });
  return config;
}

std::string name_of(QuantType type) { return quant_types().write(type); }

std::string describe_quantization(const std::optional<QuantizationConfig>& quantization) {
  if (!quantization) return "not quantised";
  return quantization->bits == 8 ? "int8" : name_of(quantization->quant_type);
}

Paths Config::data_paths() const {
  Paths paths = dataset.empty() ? training_set : dataset;
  for (const DatasetConfig& own : datasets) paths.insert(paths.end(), own.path.begin(), own.path.end());
  return paths;
}

Config Config::without_held_out_sets() const {
  Config result = *this;
  result.validation_set = result.test_set = {};
  return result;
}

// A dataset that has its own features does not inherit the top-level prompt.
Config Config::for_dataset(size_t index) const {
  const DatasetConfig& own = datasets.at(index);
  Config result = without_held_out_sets();
  const bool holds_out = !validation_set.empty() || !test_set.empty();
  result.datasets.clear();
  (holds_out ? result.training_set : result.dataset) = own.path;
  if (own.sample_size) {
    result.preprocessing.sample_size = own.sample_size;
    result.preprocessing.sample_ratio = 1;
  }
  const bool own_features = own.input_feature || own.output_feature;
  if (own_features || !own.prompt.needs_features()) {
    result.input_feature = own.input_feature;
    result.output_feature = own.output_feature;
  }
  if (own_features || !own.prompt.empty()) result.prompt = own.prompt;
  if (own.prompt.image_columns) result.prompt.image_columns = own.prompt.image_columns;
  if (prompt.image_columns && !prompt.names_images() && !result.prompt.image_columns)
    result.prompt.image_columns.emplace();
  return result;
}

}  // namespace finetune
