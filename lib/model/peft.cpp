#include "model/peft.h"

#include <ATen/ops/cat.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <regex>
#include <set>

#include "base/strings.h"
#include "model/fields.h"

namespace finetune {
namespace {

constexpr const char* kConfigFile = "adapter_config.json";
constexpr const char* kWeightsFile = "adapter_model.safetensors";
const Metadata kPeftMetadata = {{"format", "pt"}};

double lora_scale(double alpha, int64_t rank, bool rslora) {
  return alpha / (rslora ? std::sqrt(rank) : static_cast<double>(rank));
}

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
  if (settings.target_modules == std::vector<std::string>{"all-linear"}) return module_names(model);
  if (!settings.target_modules.empty()) return settings.target_modules;
  if (model.family == "phi3") return {"qkv_proj"};
  return {"q_proj", "v_proj"};
}

// The value of the first pattern that matches the end of the path, from a dot on. It goes into `used`.
double by_pattern(const ModulePatterns& patterns, const std::string& path, double fallback,
                  std::set<std::string>& used) {
  for (const auto& [pattern, value] : patterns) {
    if (!std::regex_match(path, std::regex("(.*\\.)?(" + pattern + ")"))) continue;
    used.insert(pattern);
    return value;
  }
  return fallback;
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
  if (!adapter.folded.defined()) return tensors;
  for (const auto& [key, removed] : adapter.layout.named(adapter.folded)) {
    if (key.ends_with("lora_A.weight")) tensors[key] = at::cat({tensors[key], removed});
    if (key.ends_with("lora_B.weight")) tensors[key] = at::cat({tensors[key], removed.neg()}, 1);
  }
  return tensors;
}

void refuse_other_features(const Fields& config) {
  if (config.get<std::string>("peft_type") != "LORA") {
    throw InputError("{}: peft_type is {}, and only LORA is supported.", config.source(),
                     config.json()["peft_type"].dump());
  }
  for (const char* key : {"fan_in_fan_out", "lora_bias", "use_qalora", "ensure_weight_tying", "layer_replication",
                          "target_parameters", "trainable_token_indices", "alora_invocation_tokens"}) {
    if (config.has(key) && config.json()[key] != false && !config.json()[key].empty()) {
      throw InputError("{}: `{}` is not supported. Use an adapter without it.", config.source(), key);
    }
  }
  const Json start = config.get<Json>("init_lora_weights", Json(true));
  for (const char* changes_base : {"pissa", "olora", "corda", "loftq"}) {
    if (!start.is_string() || !start.get<std::string>().starts_with(changes_base)) continue;
    throw InputError(
        "{}: init_lora_weights is {}, so the adapter needs a base that PEFT changes as it loads. Convert it to "
        "a plain adapter there; or, if base_model is that changed base, set the key to true.",
        config.source(), start.dump());
  }
}

}  // namespace

void PeftAdapter::fold_in(const Tensor& removed) {
  folded = removed;
  const double alpha_factor = config["use_rslora"] == true ? std::numbers::sqrt2 : 2;  // which keeps the scale
  const auto multiply = [](OrderedJson& value, double factor) {
    value = whole_if_possible(value.get<double>() * factor);
  };
  multiply(config["r"], 2);
  multiply(config["lora_alpha"], alpha_factor);
  for (OrderedJson& rank : config["rank_pattern"]) multiply(rank, 2);
  for (OrderedJson& alpha : config["alpha_pattern"]) multiply(alpha, alpha_factor);
}

void PeftAdapter::save(const fs::path& folder, const Tensor& flat) const {
  make_directories(folder);
  write_json(folder / kConfigFile, config);
  write_safetensors(folder / kWeightsFile, tensors_to_save(*this, flat), kPeftMetadata);
}

std::string PeftAdapter::file_sha256(const Tensor& flat) const {
  return safetensors_sha256(tensors_to_save(*this, flat), kPeftMetadata);
}

PeftAdapter new_adapter(const AdapterConfig& settings, const Architecture& model) {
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
      const auto rank =
          static_cast<int64_t>(by_pattern(settings.rank_pattern, path, static_cast<double>(settings.r), used_ranks));
      shape = {rank, lora_scale(by_pattern(settings.alpha_pattern, path, settings.alpha, used_alphas), rank,
                                settings.use_rslora)};
    }
    if (shape) paths.push_back(path);
    return shape;
  };
  const auto saves = [&](const char* table) { return std::ranges::count(settings.modules_to_save, table) > 0; };
  AdapterLayout layout(model, choose, {settings.dropout, settings.use_dora, saves("embed_tokens"), saves("lm_head")});
  if (!unmatched.empty()) {
    throw ConfigError(
        "adapter.target_modules: a {} model has no module {} to adapt. Choose from {}, or all-linear. "
        "adapter.modules_to_save trains embed_tokens and lm_head.",
        model.family, fmt::join(unmatched, ", "), join(module_names(model)));
  }
  refuse_unused("rank_pattern", settings.rank_pattern, used_ranks);
  refuse_unused("alpha_pattern", settings.alpha_pattern, used_alphas);
  return {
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
      settings.start,
      settings.loftq_iter};
}

PeftAdapter no_adapter(const Architecture& model) {
  return {{model, [](const std::string&) { return std::nullopt; }, {}}};
}

// The tensors say which modules are adapted and at what rank, whichever way the config spells that.
PeftAdapter read_adapter(const fs::path& folder, const Architecture& model) {
  const fs::path config_path = folder / kConfigFile;
  const Fields fields(read_json(config_path), config_path.string());
  refuse_other_features(fields);
  const OrderedJson config = OrderedJson::parse(read_file(config_path));  // patterns apply in their order
  const SafetensorsFile file(folder / kWeightsFile);

  const auto choose = [&](const std::string& path) -> std::optional<LoraShape> {
    const auto a = file.tensors().find(peft_key(path, "lora_A.weight"));
    if (a == file.tensors().end() || a->second.dim() != 2 || a->second.size(0) == 0) return std::nullopt;
    auto alpha = fields.get<double>("lora_alpha", 8);
    try {
      ModulePatterns patterns;
      std::set<std::string> used;
      const OrderedJson given = config.value("alpha_pattern", OrderedJson());
      for (const auto& [pattern, value] : given.items()) patterns.emplace_back(pattern, value.get<double>());
      alpha = by_pattern(patterns, path, alpha, used);
    } catch (const std::exception&) {
      fields.fail("alpha_pattern", "must map regular expressions to numbers");
    }
    return LoraShape{a->second.size(0), lora_scale(alpha, a->second.size(0), fields.get<bool>("use_rslora", false))};
  };
  const auto dropout = fields.get<double>("lora_dropout", 0);
  if (dropout < 0 || dropout >= 1) fields.fail("lora_dropout", "must be at least 0 and below 1");
  const auto holds = [&](const std::string& table) { return file.tensors().contains(peft_key(table, "weight")); };
  AdapterLayout layout(
      model, choose,
      {dropout, fields.get<bool>("use_dora", false), holds(model.module_prefix() + "embed_tokens"), holds("lm_head")});

  NamedTensors unused = file.tensors();
  for (const AdapterTensor& tensor : layout.tensors()) {
    file.floats(tensor.key, tensor.shape);
    unused.erase(tensor.key);
  }
  if (!unused.empty() || layout.size() == 0) {
    throw InputError("{}: {}. Check that the adapter was made for this base_model.", file.path().string(),
                     unused.empty()
                         ? "it holds no tensors"
                         : fmt::format("tensor {} adapts no linear module of a layer", unused.begin()->first));
  }
  return {std::move(layout), config, file.path()};
}

}  // namespace finetune
