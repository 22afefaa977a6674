#include "adapter/peft.h"
#include "base/log.h"
#include "base/regex.h"
#include "base/strings.h"

// Reads an adapter that PEFT or finetune has saved, by the meaning that PEFT gives each key of adapter_config.json.
namespace finetune {
namespace {

const std::set<std::string> kKnownKeys = {
    // The keys that we obey.
    "peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
    "modules_to_save", "trainable_token_indices", "init_lora_weights",
    // The keys that change nothing once an adapter has its values.
    "task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode",
    "megatron_config", "megatron_core", "loftq_config", "eva_config", "corda_config", "lora_ga_config",
    "qalora_group_size", "runtime_config", "bias", "merge_weights"};

// PEFT's remaining keys. A key in neither list comes from another trainer, and PEFT ignores it.
const std::set<std::string> kUnsupportedKeys = {"fan_in_fan_out",      "lora_bias",         "use_qalora",
                                                "ensure_weight_tying", "layer_replication", "alora_invocation_tokens",
                                                "use_bdlora",          "arrow_config",      "velora_config",
                                                "monteclora_config",   "kasa_config"};

// The keys that are set, and that we do not obey.
std::vector<std::string> other_keys(const Fields& config) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : config.json().get_ref<const Json::object_t&>()) {
    if (!kKnownKeys.contains(key) && value != false && !value.empty()) keys.push_back(key);
  }
  return keys;
}

// init_lora_weights in lower case, since PEFT ignores the case. Returns "" for true and false.
std::string initialisation_of(const Fields& config) {
  const Json init = config.get<Json>("init_lora_weights", Json(true));
  return init.is_string() ? ascii_lower(init.get<std::string>()) : "";
}

// A feature of PEFT's that we lack is an InputError, and a key that we do not know gets a warning.
void refuse_other_features(const Fields& config) {
  if (config.get<std::string>("peft_type") != "LORA") {
    throw InputError("{}: peft_type is {}, and only LORA is supported.", config.source(),
                     config.json()["peft_type"].dump());
  }
  for (const std::string& key : other_keys(config)) {
    if (kUnsupportedKeys.contains(key))
      throw InputError("{}: `{}` is not supported. Use an adapter without it.", config.source(), key);
    log::warning("{}: `{}` is not a key of PEFT 0.21, and is not obeyed. Check that the adapter works without it.",
                 config.source(), key);
  }
  if (!config.get<Json>("target_parameters", Json()).empty()) {
    if (config.get<bool>("use_dora", false)) config.fail("use_dora", "cannot be true beside target_parameters");
    if (config.get<double>("lora_dropout", 0) != 0) config.fail("lora_dropout", "must be 0 beside target_parameters");
  }
  const std::string init = initialisation_of(config);
  for (const char* changes_base : {"pissa", "olora", "corda", "loftq", "lora_ga"}) {
    if (!init.starts_with(changes_base)) continue;
    throw InputError(
        "{}: init_lora_weights is {}, so the adapter needs a base that PEFT changes as it loads. Convert it to "
        "a plain adapter there; or, if base_model is that changed base, set the key to true.",
        config.source(), dump_json(init));
  }
}

// The key's value is a regular expression for the whole path, or a list of the ends of paths.
bool names_module(const Fields& config, const std::string& key, const std::string& path) {
  if (config.json()[key].is_string()) return Regex(config.get<std::string>(key)).matches_whole(path);
  return std::ranges::any_of(config.get<std::vector<std::string>>(key),
                             [&](const std::string& end) { return names_path(end, path); });
}

// Whether PEFT would adapt the module.
bool is_target(const Fields& config, const std::string& path, int64_t layer) {
  if (config.has("exclude_modules") && names_module(config, "exclude_modules", path)) return false;
  if (!config.has("target_modules") || config.json()["target_modules"] == "all-linear") return true;
  const Json layers = config.get<Json>("layers_to_transform", Json());  // a number or a list
  const bool in_layer = layers.empty() || std::count(layers.begin(), layers.end(), Json(layer)) > 0;
  return in_layer && names_module(config, "target_modules", path);
}

// The tokens that trainable_token_indices gives the embedding or the head.
std::vector<int64_t> trained_tokens(const Fields& config, const std::string& path) {
  const std::string key = "trainable_token_indices";
  if (!config.has(key)) return {};
  if (!config.json()[key].is_object())
    return path == "lm_head" ? std::vector<int64_t>() : config.get<std::vector<int64_t>>(key);
  for (const auto& [end, ids] : config.get<std::map<std::string, std::vector<int64_t>>>(key)) {
    if (path.ends_with(end)) return ids;
  }
  return {};
}

// PEFT also stores an embedding or head that is frozen, if the module is wrapped or the vocabulary has been resized.
AdapterStyle read_style(const Fields& fields, const SafetensorsFile& file, const Architecture& model,
                        ScalarUse scalar) {
  const std::string embedding = model.naming.module_prefix + "embed_tokens";
  const auto whole = [&](const std::string& matrix) -> std::string {
    for (const char* tensor : {"weight", "base_layer.weight", "token_adapter.base_layer.weight"}) {
      if (file.tensors().contains(peft_key(matrix, tensor))) return tensor;
    }
    return "";
  };
  const auto is_frozen = [&](const std::string& matrix) {
    return std::ranges::none_of(fields.get<std::vector<std::string>>("modules_to_save", std::vector<std::string>()),
                                [&](const std::string& end) { return matrix.ends_with(end); });
  };
  AdapterStyle style{.dropout = fields.get<double>("lora_dropout", 0),
                     .dora = fields.get<bool>("use_dora", false),
                     .embedding = !whole(embedding).empty(),
                     .head = !whole("lm_head").empty(),
                     .frozen_embedding = is_frozen(embedding),
                     .frozen_head = is_frozen("lm_head"),
                     .scalar = scalar,
                     .embedding_tensor = whole(embedding),
                     .head_tensor = whole("lm_head"),
                     .embedding_ids = trained_tokens(fields, embedding),
                     .head_ids = trained_tokens(fields, "lm_head")};
  if (style.dropout < 0 || style.dropout >= 1) fields.fail("lora_dropout", "must be at least 0 and below 1");
  style.shared_rows =
      model.tied_head && !style.embedding_ids.empty() && !file.tensors().contains(peft_key("lm_head", kTokenRows));
  if (style.shared_rows) style.head_ids = style.embedding_ids;
  for (const std::vector<int64_t>& ids : {style.embedding_ids, style.head_ids}) {
    if (std::set(ids.begin(), ids.end()).size() < ids.size()) fields.fail("trainable_token_indices", "repeats a token");
    if (std::ranges::all_of(ids, [&](int64_t id) { return id >= 0 && id < model.vocabulary; })) continue;
    throw InputError(
        "{}: the adapter trains tokens that the model lacks. Name them, in order, in model_parameters.new_tokens.",
        fields.source());
  }
  return style;
}

// 0 if the file has no A for the target. The experts' keys do not name their parameter: see AdapterLayout::adapt_layer.
int64_t stored_rank(const SafetensorsFile& file, const Architecture& model, const LoraTarget& target) {
  const auto rows_of_a = [&](const std::string& path) -> int64_t {
    const auto a = file.tensors().find(peft_key(path, "lora_A.weight"));
    return a == file.tensors().end() || a->second.dim() != 2 ? 0 : a->second.size(0);
  };
  if (target.role != ModuleRole::Experts) return rows_of_a(target.module);
  const int64_t inner = target.parameter.ends_with("gate_up_proj") ? rows_of_a(target.module + ".base_layer") : 0;
  return (inner > 0 ? inner : rows_of_a(target.module)) / model.experts().count;
}

// A module's rank comes from its tensors, so `r` and rank_pattern are not needed.
AdapterLayout read_layout(const OrderedJson& config, const Fields& fields, const SafetensorsFile& file,
                          const Architecture& model, ScalarUse scalar) {
  ModulePatterns alphas;
  const OrderedJson given = config.value("alpha_pattern", OrderedJson());
  for (const auto& [pattern, value] : given.items()) {
    if (!given.is_object() || !value.is_number())
      fields.fail("alpha_pattern", "must map regular expressions to numbers");
    alphas.emplace_back(pattern, value.get<double>());
  }
  const auto parameters = fields.get<std::vector<std::string>>("target_parameters", std::vector<std::string>());
  const auto choose = [&](const LoraTarget& target) -> std::optional<LoraShape> {
    const bool as_parameter =
        std::ranges::any_of(parameters, [&](const std::string& name) { return names_path(name, target.parameter); });
    const int64_t lora_rank = stored_rank(file, model, target);
    if (lora_rank == 0 || (!as_parameter && !target.is_linear())) return std::nullopt;  // refuse_tensor may follow
    if (target.layer < 0 && fields.get<bool>("use_dora", false)) return std::nullopt;   // refuse_tensor follows
    if (!as_parameter && !is_target(fields, target.module, target.layer)) {
      fields.fail(
          "target_modules",
          fmt::format("(with exclude_modules and layers_to_transform) leaves out {}, whose tensors PEFT would not use",
                      target.module));
    }
    const double alpha =
        by_pattern(alphas, as_parameter ? target.parameter : target.module, fields.get<double>("lora_alpha", 8));
    return LoraShape{lora_rank, lora_scale(alpha, lora_rank, fields.get<bool>("use_rslora", false))};
  };
  try {
    return {model, choose, read_style(fields, file, model, scalar)};
  } catch (const ConfigError& error) {
    throw InputError("{}: alpha_pattern, target_modules or exclude_modules: {}", fields.source(), error.what());
  }
}

// An adapter's keys follow the class that trained it, which for a multimodal checkpoint may be the decoder's alone.
Architecture as_named_in(const SafetensorsFile& file, const Architecture& model) {
  for (const std::string_view prefix : {kNestedPrefix, kPlainPrefix}) {
    const std::string start = peft_key(std::string(prefix) + "layers", "");
    if (std::ranges::any_of(file.tensors(), [&](const auto& tensor) { return tensor.first.starts_with(start); }))
      return model.with_module_prefix(prefix);
  }
  return model;
}

[[noreturn]] void refuse_tensor(const SafetensorsFile& file, const std::string& key) {
  if (key == peft_key("score", "weight")) {
    throw InputError("{}: this is a reward model or a classifier, with a `score` head. Set trainer.type to reward.",
                     file.path().string());
  }
  if (Regex(R"(.*\.experts\.\d+\..*)").matches_whole(key)) {
    throw InputError(
        "{}: tensor {} adapts one expert by itself, as vLLM and Transformers 4 do. Load the adapter in PEFT 0.21 and "
        "save it again, which stacks the experts.",
        file.path().string(), key);
  }
  const bool of_embedding =
      key.find(".lm_head.") != std::string::npos || key.find(".embed_tokens.") != std::string::npos;
  throw InputError(
      "{}: tensor {} adapts no linear module of a layer. {}", file.path().string(), key,
      of_embedding
          ? "LoRA on embed_tokens, and DoRA on lm_head, are not supported: merge this adapter in PEFT, and name "
            "the result as base_model."
          : "Check that the adapter was made for this base_model.");
}

std::string read_config_text(const fs::path& path) { return read_file(path, 16, "an adapter's config"); }

}  // namespace

void refuse_other_training(const fs::path& folder) {
  const std::string path = folder / kAdapterConfigFile;
  const Fields config(parse_json(read_config_text(path), path), path);
  for (const std::string& key : other_keys(config)) {
    if (kUnsupportedKeys.contains(key)) continue;  // read_adapter refuses these
    throw InputError(
        "{}: `{}` is not a key of PEFT 0.21, and training would not obey it. If the adapter works without that key, "
        "remove it.",
        config.source(), key);
  }
  if (initialisation_of(config) != "mica") return;
  throw InputError(
      "{}: init_lora_weights is mica, which freezes every B, and training here would change them. To train them, set "
      "the key to true.",
      config.source());
}

PeftAdapter read_adapter(const fs::path& folder, const Architecture& model, ScalarUse scalar) {
  const std::string path = folder / kAdapterConfigFile;
  const std::string text = read_config_text(path);
  const Fields fields(parse_json(text, path), path);
  refuse_other_features(fields);
  fields.count("r", 8);
  const OrderedJson config = OrderedJson::parse(text);  // patterns apply in their order
  const SafetensorsFile file(folder / kAdapterWeightsFile);
  PeftAdapter adapter{read_layout(config, fields, file, as_named_in(file, model), scalar), config, file.path()};
  if (scalar == ScalarUse::Reward) describe_as_reward_model(adapter.config);

  NamedTensors unused = file.tensors();
  for (const AdapterTensor& tensor : adapter.layout.tensors()) {
    if (tensor.key != adapter.layout.scalar().key || unused.contains(tensor.key))
      file.floats(tensor.key, tensor.shape_in_peft());
    unused.erase(tensor.key);
  }
  for (const auto& [key, tensor] : unused) {
    const auto holds = [&name = key](const std::string& tower) {
      return name.find("." + tower + ".") != std::string::npos;
    };
    if (std::ranges::none_of(model.naming.towers, holds)) refuse_tensor(file, key);
    adapter.carried[key] = tensor.clone();
  }
  if (adapter.layout.size() <= adapter.layout.first_trained()) {
    throw InputError("{}: the file holds no tensors to train. Check that the adapter was made for this base_model.",
                     file.path().string());
  }
  if (adapter.changes_tower()) {
    log::warning(
        "{}: the adapter changes the vision tower. Those tensors stay in the adapter, but are not applied, trained or "
        "merged, so only text gives PEFT's results. For pictures, merge the adapter in PEFT first.",
        file.path().string());
  } else if (!unused.empty()) {
    log::note("{}: {} tensors of a tower stay in the adapter, but are neither trained nor merged.",
              file.path().string(), unused.size());
  }
  return adapter;
}

}  // namespace finetune
