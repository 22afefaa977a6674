#include "adapter/peft.h"

#include <ATen/ops/cat.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>

#include "adapter/peft_config.h"
#include "base/log.h"
#include "base/strings.h"

namespace finetune {
namespace {

constexpr const char* kConfigFile = "adapter_config.json";
constexpr const char* kWeightsFile = "adapter_model.safetensors";
const Metadata kPeftMetadata = {{"format", "pt"}};

OrderedJson whole_if_possible(double number) {
  return number == std::floor(number) ? OrderedJson(static_cast<int64_t>(number)) : OrderedJson(number);
}

// Such as q_proj.
std::vector<std::string> module_names(const Architecture& model) {
  std::vector<std::string> names;
  for (const ProjectionShape& shape : model.projections) {
    for (const Module& module : shape.modules) names.push_back(split(module.name, '.').back());
  }
  return names;
}

std::vector<std::string> resolve_targets(const AdapterConfig& settings, const Architecture& model) {
  if (std::ranges::count(settings.target_modules, "all-linear") > 0) {
    std::vector<std::string> names = module_names(model);
    if (std::ranges::count(settings.target_modules, "lm_head") > 0) names.emplace_back("lm_head");
    return names;
  }
  if (!settings.target_modules.empty()) return settings.target_modules;
  if (model.family == "phi3") return {"qkv_proj"};
  return {"q_proj", "v_proj"};
}

OrderedJson patterns_to_json(const ModulePatterns& patterns) {
  OrderedJson map = OrderedJson::object();
  for (const auto& [pattern, value] : patterns) map[pattern] = whole_if_possible(value);
  return map;
}

void refuse_unused(const char* key, const ModulePatterns& patterns, const std::set<std::string>& used) {
  for (const auto& [pattern, value] : patterns) {
    if (used.contains(pattern)) continue;
    throw ConfigError("adapter.{}: `{}` applies to no adapted module. Correct it, or add the module to target_modules.",
                      key, pattern);
  }
}

NamedTensors tensors_to_save(const PeftAdapter& adapter, const Tensor& flat) {
  NamedTensors tensors = adapter.layout.named(flat);
  for (const auto& [key, removed] :
       adapter.absorbed.defined() ? adapter.layout.named(adapter.absorbed) : NamedTensors()) {
    if (key.ends_with("lora_A.weight")) tensors[key] = at::cat({tensors[key], removed});
    if (key.ends_with("lora_B.weight")) tensors[key] = at::cat({tensors[key], removed.neg()}, 1);
  }
  for (const AdapterTensor& b : adapter.layout.tensors()) {
    if (adapter.common_scale && b.scale != 0) tensors[b.key] = tensors[b.key].mul(b.scale / *adapter.common_scale);
  }
  if (adapter.layout.style().scalar == ScalarUse::Value) tensors.erase(adapter.layout.scalar().key);
  tensors.insert(adapter.carried.begin(), adapter.carried.end());
  return tensors;
}

double config_scale(const OrderedJson& config) {
  const auto get = [&](const char* key, const OrderedJson& otherwise) {
    return config.contains(key) && !config[key].is_null() ? config[key] : otherwise;
  };
  return lora_scale(get("lora_alpha", 8), get("r", 8), get("use_rslora", false));
}

// Older vLLM reads neither pattern, and scales every module by lora_alpha and r. So the file gives each module the
// alpha that makes this its scale in PEFT too.
void save_with_one_scale(PeftAdapter& adapter, const AdapterConfig& settings) {
  adapter.common_scale = config_scale(adapter.config);
  ModulePatterns alphas = settings.rank_pattern;
  for (auto& [pattern, value] : alphas) {
    const double ratio = value / static_cast<double>(settings.r);
    value = settings.alpha * (settings.use_rslora ? std::sqrt(ratio) : ratio);
  }
  adapter.config["alpha_pattern"] = patterns_to_json(alphas);
}

ModulePatterns read_patterns(const OrderedJson& config, const Fields& fields, const std::string& key) {
  ModulePatterns patterns;
  const OrderedJson given = config.value(key, OrderedJson());
  for (const auto& [pattern, value] : given.items()) {
    if (!given.is_object() || !value.is_number()) fields.fail(key, "must map regular expressions to numbers");
    patterns.emplace_back(pattern, value.get<double>());
  }
  return patterns;
}

// Both matrices get the rows, or the model could read a new token but never write it.
AdapterStyle new_style(const AdapterConfig& settings, const Architecture& model, ScalarUse scalar) {
  const auto saves = [&](const char* matrix) { return std::ranges::count(settings.modules_to_save, matrix) > 0; };
  AdapterStyle style{.dropout = settings.dropout,
                     .dora = settings.use_dora,
                     .embedding = saves("embed_tokens"),
                     .head = saves("lm_head"),
                     .scalar = scalar};
  std::set<int64_t> ids(settings.trainable_token_indices.begin(), settings.trainable_token_indices.end());
  ids.insert(model.tokenizer.ids.begin(), model.tokenizer.ids.end());
  if (style.embedding || ids.empty()) return style;
  if (*ids.rbegin() >= model.vocabulary) {
    throw ConfigError(
        "adapter.trainable_token_indices: the model's ids end at {}. Remove {}, or add a token by name, with "
        "model_parameters.new_tokens.",
        model.vocabulary - 1, *ids.rbegin());
  }
  style.embedding_ids.assign(ids.begin(), ids.end());
  style.shared_rows = model.tied_head;
  if (style.shared_rows || scalar != ScalarUse::Reward) style.head_ids = style.embedding_ids;
  return style;
}

// PEFT also stores embeddings that it does not train, if it wraps them or the vocabulary has been resized.
AdapterStyle read_style(const Fields& fields, const SafetensorsFile& file, const Architecture& model,
                        ScalarUse scalar) {
  const std::string embedding = model.module_prefix() + "embed_tokens";
  const auto whole = [&](const std::string& matrix) -> std::string {
    for (const char* tensor : {"weight", "base_layer.weight", "token_adapter.base_layer.weight"}) {
      if (file.tensors().contains(peft_key(matrix, tensor))) return tensor;
    }
    return "";
  };
  AdapterStyle style{fields.get<double>("lora_dropout", 0),
                     fields.get<bool>("use_dora", false),
                     !whole(embedding).empty(),
                     !whole("lm_head").empty(),
                     !is_trained_whole(fields, embedding),
                     !is_trained_whole(fields, "lm_head"),
                     scalar,
                     whole(embedding),
                     whole("lm_head"),
                     trained_tokens(fields, embedding),
                     trained_tokens(fields, "lm_head")};
  if (style.dropout < 0 || style.dropout >= 1) fields.fail("lora_dropout", "must be at least 0 and below 1");
  style.shared_rows =
      model.tied_head && !style.embedding_ids.empty() && !file.tensors().contains(peft_key("lm_head", kTokenRows));
  if (style.shared_rows) style.head_ids = style.embedding_ids;
  for (const std::vector<int64_t>& ids : {style.embedding_ids, style.head_ids}) {
    if (std::set(ids.begin(), ids.end()).size() < ids.size()) fields.fail("trainable_token_indices", "repeats a token");
    if (std::ranges::all_of(ids, [&](int64_t id) { return id >= 0 && id < model.vocabulary; })) continue;
    throw InputError("{}: it trains tokens that the model lacks. Name them, in order, in model_parameters.new_tokens.",
                     fields.source());
  }
  return style;
}

// The tensors give the rank, whichever way the config spells that.
AdapterLayout read_layout(const OrderedJson& config, const Fields& fields, const SafetensorsFile& file,
                          const Architecture& model, ScalarUse scalar) {
  const ModulePatterns alphas = read_patterns(config, fields, "alpha_pattern");
  const size_t layers = (model.module_prefix() + "layers.").size();
  const auto choose = [&](const std::string& path) -> std::optional<LoraShape> {
    const auto a = file.tensors().find(peft_key(path, "lora_A.weight"));
    if (a == file.tensors().end() || a->second.dim() != 2 || a->second.size(0) == 0) return std::nullopt;
    if (path == "lm_head" && fields.get<bool>("use_dora", false)) return std::nullopt;  // its tensors are then refused
    if (!is_target(fields, path, path == "lm_head" ? -1 : std::stoll(path.substr(layers)))) {
      fields.fail(
          "target_modules",
          fmt::format("(with exclude_modules and layers_to_transform) leaves out {}, whose tensors PEFT would not use",
                      path));
    }
    std::set<std::string> used;
    const double alpha = by_pattern(alphas, path, fields.get<double>("lora_alpha", 8), used);
    return LoraShape{a->second.size(0), lora_scale(alpha, a->second.size(0), fields.get<bool>("use_rslora", false))};
  };
  try {
    return {model, choose, read_style(fields, file, model, scalar)};
  } catch (const ConfigError& error) {
    throw InputError("{}: alpha_pattern, target_modules or exclude_modules: {}", fields.source(), error.what());
  }
}

void describe_trained_tokens(const AdapterStyle& style, OrderedJson& config) {
  if (style.embedding_ids.empty()) return;
  OrderedJson& indices = config["trainable_token_indices"] = {{"embed_tokens", style.embedding_ids}};
  if (!style.head_ids.empty() && !style.shared_rows) indices["lm_head"] = style.head_ids;
}

// As PEFT describes an adapter of AutoModelForSequenceClassification.
void describe_as_reward_model(OrderedJson& config) {
  config["task_type"] = "SEQ_CLS";
  OrderedJson& saved = config["modules_to_save"];
  if (std::count(saved.begin(), saved.end(), "score") == 0) saved.push_back("score");
}

[[noreturn]] void refuse_tensor(const SafetensorsFile& file, const std::string& key) {
  if (key == peft_key("score", "weight")) {
    throw InputError("{}: this is a reward model or a classifier, with a `score` head. Set trainer.type to reward.",
                     file.path().string());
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

void PeftAdapter::absorb(const Tensor& removed) {
  absorbed = removed;
  const double alpha_factor = config["use_rslora"] == true ? std::numbers::sqrt2 : 2;  // which keeps the scale
  const auto multiply = [](OrderedJson& value, double factor) {
    value = whole_if_possible(value.get<double>() * factor);
  };
  multiply(config["r"], 2);
  multiply(config["lora_alpha"], alpha_factor);
  for (OrderedJson& lora_rank : config["rank_pattern"]) multiply(lora_rank, 2);
  for (OrderedJson& alpha : config["alpha_pattern"]) multiply(alpha, alpha_factor);
}

void PeftAdapter::train_tokens(const std::vector<int64_t>& ids, const Architecture& model) {
  if (ids.empty()) return;
  AdapterStyle style = layout.style();
  if (!style.changes_embeddings()) style.shared_rows = model.tied_head;
  for (const int64_t id : ids) {
    if (std::ranges::count(style.embedding_ids, id) == 0) style.embedding_ids.push_back(id);
    const bool writes = style.shared_rows || style.scalar != ScalarUse::Reward;
    if (writes && std::ranges::count(style.head_ids, id) == 0) style.head_ids.push_back(id);
  }
  const auto as_before = [&](const std::string& path) -> std::optional<LoraShape> {
    const auto b = std::ranges::find(layout.tensors(), peft_key(path, "lora_B.weight"), &AdapterTensor::key);
    return b == layout.tensors().end() ? std::nullopt : std::optional(LoraShape{b->shape[1], b->scale});
  };
  layout = AdapterLayout(model, as_before, style);
  describe_trained_tokens(style, config);
}

void PeftAdapter::save(const fs::path& folder, const Tensor& flat) const {
  make_directories(folder);
  write_json(folder / kConfigFile, config);
  write_safetensors(folder / kWeightsFile, tensors_to_save(*this, flat), kPeftMetadata);
}

std::string PeftAdapter::file_sha256(const Tensor& flat) const {
  return safetensors_sha256(tensors_to_save(*this, flat), kPeftMetadata);
}

PeftAdapter new_adapter(const AdapterConfig& settings, const Architecture& model, ScalarUse scalar) {
  const std::vector<std::string> targets = resolve_targets(settings, model);
  std::set<std::string> unmatched(targets.begin(), targets.end());
  std::set<std::string> used_ranks;
  std::set<std::string> used_alphas;
  std::vector<std::string> paths;
  const auto choose = [&](const std::string& path) {
    std::optional<LoraShape> shape;
    for (const std::string& target : targets) {
      if (path != target && !path.ends_with("." + target)) continue;
      unmatched.erase(target);
      const auto lora_rank =
          static_cast<int64_t>(by_pattern(settings.rank_pattern, path, static_cast<double>(settings.r), used_ranks));
      shape = {lora_rank, lora_scale(by_pattern(settings.alpha_pattern, path, settings.alpha, used_alphas), lora_rank,
                                     settings.use_rslora)};
    }
    if (shape) paths.push_back(path);
    return shape;
  };
  const AdapterStyle style = new_style(settings, model, scalar);
  AdapterLayout layout(model, choose, style);
  if (!unmatched.empty()) {
    throw ConfigError(
        "adapter.target_modules: a {} model has no module {} to adapt. Choose from {}, lm_head, or all-linear. "
        "adapter.modules_to_save trains embed_tokens.",
        model.family, fmt::join(unmatched, ", "), join(module_names(model)));
  }
  refuse_unused("rank_pattern", settings.rank_pattern, used_ranks);
  refuse_unused("alpha_pattern", settings.alpha_pattern, used_alphas);
  PeftAdapter adapter{
      std::move(layout),
      {{"peft_type", "LORA"},
       {"task_type", "CAUSAL_LM"},
       {"base_model_name_or_path", nullptr},
       {"r", settings.r},
       {"lora_alpha", whole_if_possible(settings.alpha)},
       {"lora_dropout", settings.dropout},
       {"target_modules", model.beside_vision ? paths : targets},  // short names would match the vision tower too
       {"use_rslora", settings.use_rslora},
       {"use_dora", settings.use_dora},
       {"rank_pattern", patterns_to_json(settings.rank_pattern)},
       {"alpha_pattern", patterns_to_json(settings.alpha_pattern)},
       {"modules_to_save", settings.modules_to_save.empty() ? OrderedJson() : OrderedJson(settings.modules_to_save)},
       {"bias", "none"},
       {"fan_in_fan_out", false},
       {"init_lora_weights", true},
       {"inference_mode", true}},
      std::nullopt,
      settings.init,
      settings.loftq_iter};
  describe_trained_tokens(style, adapter.config);
  if (scalar == ScalarUse::Reward) describe_as_reward_model(adapter.config);
  if (has_own_scales(adapter)) save_with_one_scale(adapter, settings);
  return adapter;
}

PeftAdapter no_adapter(const Architecture& model) {
  return {{model, [](const std::string&) { return std::nullopt; }, {}}};
}

bool has_own_scales(const PeftAdapter& adapter) {
  const double scale = config_scale(adapter.config);
  return std::ranges::any_of(adapter.layout.tensors(), [&](const AdapterTensor& b) {
    return b.scale != 0 && std::abs((b.scale / scale) - 1) > 1e-9;
  });
}

void refuse_other_training(const fs::path& folder) {
  const std::string path = folder / kConfigFile;
  refuse_unobeyed_keys({parse_json(read_config_text(path), path), path});
}

PeftAdapter read_adapter(const fs::path& folder, const Architecture& model, ScalarUse scalar) {
  const fs::path config_path = folder / kConfigFile;
  const std::string text = read_config_text(config_path);
  const Fields fields(parse_json(text, config_path.string()), config_path.string());
  refuse_other_features(fields);
  fields.count("r", 8);
  const OrderedJson config = OrderedJson::parse(text);  // patterns apply in their order
  const SafetensorsFile file(folder / kWeightsFile);
  PeftAdapter adapter{read_layout(config, fields, file, model, scalar), config, file.path()};
  if (scalar == ScalarUse::Reward) describe_as_reward_model(adapter.config);

  NamedTensors unused = file.tensors();
  for (const AdapterTensor& tensor : adapter.layout.tensors()) {
    if (tensor.key != adapter.layout.scalar().key || unused.contains(tensor.key)) file.floats(tensor.key, tensor.shape);
    unused.erase(tensor.key);
  }
  for (const auto& [key, tensor] : unused) {
    const bool sees =
        key.find(".vision_tower.") != std::string::npos || key.find(".multi_modal_projector.") != std::string::npos;
    if (!model.beside_vision || !sees) refuse_tensor(file, key);
    adapter.carried[key] = tensor.clone();
  }
  if (adapter.layout.size() <= adapter.layout.first_trained()) {
    throw InputError("{}: it holds no tensors to train. Check that the adapter was made for this base_model.",
                     file.path().string());
  }
  if (!unused.empty()) {
    log::note("{}: the vision tower's {} tensors stay in the adapter, but are neither trained nor merged.",
              file.path().string(), unused.size());
  }
  return adapter;
}

}  // namespace finetune
