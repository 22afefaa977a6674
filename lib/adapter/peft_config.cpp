#include "adapter/peft_config.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "base/regex.h"
#include "base/strings.h"

namespace finetune {
namespace {

// Those that we obey, and those that change nothing once an adapter has its values.
const std::set<std::string> kKnownKeys = {"peft_type",
                                          "r",
                                          "lora_alpha",
                                          "lora_dropout",
                                          "use_rslora",
                                          "use_dora",
                                          "rank_pattern",
                                          "alpha_pattern",
                                          "target_modules",
                                          "exclude_modules",
                                          "layers_to_transform",
                                          "layers_pattern",
                                          "modules_to_save",
                                          "trainable_token_indices",
                                          "init_lora_weights",
                                          "task_type",
                                          "auto_mapping",
                                          "peft_version",
                                          "base_model_name_or_path",
                                          "revision",
                                          "inference_mode",
                                          "megatron_config",
                                          "megatron_core",
                                          "loftq_config",
                                          "eva_config",
                                          "corda_config",
                                          "lora_ga_config",
                                          "qalora_group_size",
                                          "runtime_config",
                                          "bias",
                                          "merge_weights"};

// PEFT's other keys. It passes over any that it does not have, as other trainers add.
const std::set<std::string> kUnsupportedKeys = {"fan_in_fan_out",          "lora_bias",         "use_qalora",
                                                "ensure_weight_tying",     "layer_replication", "target_parameters",
                                                "alora_invocation_tokens", "use_bdlora",        "arrow_config",
                                                "velora_config",           "monteclora_config", "kasa_config"};

// A string is a regular expression for the whole path, and a list has the ends of paths.
bool names_module(const Fields& config, const std::string& key, const std::string& path) {
  if (config.json()[key].is_string()) return Regex(config.get<std::string>(key)).matches_whole(path);
  return std::ranges::any_of(config.get<std::vector<std::string>>(key),
                             [&](const std::string& end) { return path == end || path.ends_with("." + end); });
}

// Those that are set, and that we do not obey.
std::vector<std::string> other_keys(const Fields& config) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : config.json().get_ref<const Json::object_t&>()) {
    if (!kKnownKeys.contains(key) && value != false && !value.empty()) keys.push_back(key);
  }
  return keys;
}

// PEFT ignores its case. Empty for true and false.
std::string initialisation_of(const Fields& config) {
  const Json init = config.get<Json>("init_lora_weights", Json(true));
  return init.is_string() ? ascii_lower(init.get<std::string>()) : "";
}

}  // namespace

double lora_scale(double alpha, int64_t lora_rank, bool rslora) {
  return alpha / (rslora ? std::sqrt(lora_rank) : static_cast<double>(lora_rank));
}

double by_pattern(const ModulePatterns& patterns, const std::string& path, double fallback,
                  std::set<std::string>& used) {
  for (const auto& [pattern, value] : patterns) {
    if (!Regex(pattern, R"((?:.*\.)?)").matches_whole(path)) continue;
    used.insert(pattern);
    return value;
  }
  return fallback;
}

bool is_target(const Fields& config, const std::string& path, int64_t layer) {
  if (config.has("exclude_modules") && names_module(config, "exclude_modules", path)) return false;
  if (!config.has("target_modules") || config.json()["target_modules"] == "all-linear") return true;
  const Json layers = config.get<Json>("layers_to_transform", Json());  // a number or a list
  const bool in_layer = layers.empty() || std::count(layers.begin(), layers.end(), Json(layer)) > 0;
  return in_layer && names_module(config, "target_modules", path);
}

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

bool is_trained_whole(const Fields& config, const std::string& path) {
  return config.has("modules_to_save") &&
         std::ranges::any_of(config.get<std::vector<std::string>>("modules_to_save"),
                             [&](const std::string& end) { return path.ends_with(end); });
}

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
  const std::string init = initialisation_of(config);
  for (const char* changes_base : {"pissa", "olora", "corda", "loftq", "lora_ga"}) {
    if (!init.starts_with(changes_base)) continue;
    throw InputError(
        "{}: init_lora_weights is {}, so the adapter needs a base that PEFT changes as it loads. Convert it to "
        "a plain adapter there; or, if base_model is that changed base, set the key to true.",
        config.source(), dump_json(init));
  }
}

void refuse_unobeyed_keys(const Fields& config) {
  for (const std::string& key : other_keys(config)) {
    if (kUnsupportedKeys.contains(key)) continue;  // which reading the adapter refuses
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

}  // namespace finetune
