#include "model/peft.h"

#include <cmath>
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

// The value of the first pattern that matches the end of the path, from a dot on.
double by_pattern(const OrderedJson& patterns, const std::string& path, double fallback) {
  for (const auto& [pattern, value] : patterns.items()) {
    if (std::regex_match(path, std::regex("(.*\\.)?(" + pattern + ")"))) return value.get<double>();
  }
  return fallback;
}

void refuse_other_features(const Fields& config) {
  if (config.get<std::string>("peft_type") != "LORA") {
    throw InputError("{}: peft_type is {}, and only LORA is supported.", config.source(),
                     config.json()["peft_type"].dump());
  }
  for (const char* key :
       {"use_dora", "fan_in_fan_out", "lora_bias", "use_qalora", "modules_to_save", "layer_replication",
        "target_parameters", "trainable_token_indices", "alora_invocation_tokens"}) {
    if (config.has(key) && config.json()[key] != false && !config.json()[key].empty()) {
      throw InputError("{}: `{}` is not supported. Use an adapter without it.", config.source(), key);
    }
  }
}

}  // namespace

Tensor PeftAdapter::starting_values(uint64_t seed) const {
  return weights ? layout.read(SafetensorsFile(*weights)) : layout.initial(seed);
}

void PeftAdapter::save(const fs::path& folder, const Tensor& flat) const {
  make_directories(folder);
  write_json(folder / kConfigFile, config);
  write_safetensors(folder / kWeightsFile, layout.named(flat), kPeftMetadata);
}

std::string PeftAdapter::file_sha256(const Tensor& flat) const {
  return safetensors_sha256(layout.named(flat), kPeftMetadata);
}

PeftAdapter new_adapter(const AdapterConfig& settings, const Architecture& model) {
  const std::vector<std::string> targets = resolve_targets(settings, model);
  std::set<std::string> unmatched(targets.begin(), targets.end());
  std::vector<std::string> paths;
  const auto choose = [&](const std::string& path) {
    std::optional<LoraShape> shape;
    for (const std::string& target : targets) {
      if (path != target && !path.ends_with("." + target)) continue;
      unmatched.erase(target);
      shape = {settings.r, lora_scale(settings.alpha, settings.r, settings.use_rslora)};
    }
    if (shape) paths.push_back(path);
    return shape;
  };
  AdapterLayout layout(model, choose, settings.dropout);
  if (!unmatched.empty()) {
    throw ConfigError("adapter.target_modules: a {} model has no module {} to adapt. Choose from {}, or all-linear.",
                      model.family, fmt::join(unmatched, ", "), join(module_names(model)));
  }
  return {std::move(layout),
          {{"peft_type", "LORA"},
           {"task_type", "CAUSAL_LM"},
           {"base_model_name_or_path", nullptr},
           {"r", settings.r},
           {"lora_alpha", whole_if_possible(settings.alpha)},
           {"lora_dropout", settings.dropout},
           {"target_modules", model.beside_vision ? paths : targets},  // short names would match the vision tower too
           {"use_rslora", settings.use_rslora},
           {"bias", "none"},
           {"fan_in_fan_out", false},
           {"init_lora_weights", true},
           {"inference_mode", true}}};
}

// The tensors say which modules are adapted and at what rank, whichever way the config spells that.
PeftAdapter read_adapter(const fs::path& folder, const Architecture& model) {
  const fs::path config_path = folder / kConfigFile;
  const Fields fields(read_json(config_path), config_path.string());
  refuse_other_features(fields);
  const OrderedJson config = OrderedJson::parse(read_file(config_path));  // patterns apply in their order
  const SafetensorsFile file(folder / kWeightsFile);

  const auto choose = [&](const std::string& path) -> std::optional<LoraShape> {
    const auto a = file.tensors().find(peft_key(path, 'A'));
    if (a == file.tensors().end() || a->second.dim() != 2 || a->second.size(0) == 0) return std::nullopt;
    auto alpha = fields.get<double>("lora_alpha", 8);
    try {
      if (fields.has("alpha_pattern")) alpha = by_pattern(config["alpha_pattern"], path, alpha);
    } catch (const std::exception&) {
      fields.fail("alpha_pattern", "must map regular expressions to numbers");
    }
    return LoraShape{a->second.size(0), lora_scale(alpha, a->second.size(0), fields.get<bool>("use_rslora", false))};
  };
  const auto dropout = fields.get<double>("lora_dropout", 0);
  if (dropout < 0 || dropout >= 1) fields.fail("lora_dropout", "must be at least 0 and below 1");
  AdapterLayout layout(model, choose, dropout);

  NamedTensors unused = file.tensors();
  for (const AdapterMatrix& matrix : layout.matrices()) {
    file.floats(matrix.key, {matrix.rows, matrix.columns});
    unused.erase(matrix.key);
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
