#include "adapter/peft.h"

#include <ATen/ops/cat.h>

#include <cmath>
#include <numbers>

#include "base/regex.h"
#include "base/strings.h"

namespace finetune {
namespace {

const Metadata kPeftMetadata = {{"format", "pt"}};

OrderedJson whole_if_possible(double number) {
  return number == std::floor(number) ? OrderedJson(static_cast<int64_t>(number)) : OrderedJson(number);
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
  NamedTensors tensors = adapter.layout.for_peft(flat);
  for (const auto& [key, removed] :
       adapter.absorbed.defined() ? adapter.layout.for_peft(adapter.absorbed) : NamedTensors()) {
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

// Older vLLM reads neither rank_pattern nor alpha_pattern, and scales every module by lora_alpha and r. So the saved
// alpha_pattern gives every module that one scale in PEFT too, and each saved B makes up the difference.
void save_with_one_scale(PeftAdapter& adapter, const AdapterConfig& settings) {
  adapter.common_scale = config_scale(adapter.config);
  ModulePatterns alphas = settings.rank_pattern;
  for (auto& [pattern, value] : alphas) {
    const double ratio = value / static_cast<double>(settings.r);
    value = settings.alpha * (settings.use_rslora ? std::sqrt(ratio) : ratio);
  }
  adapter.config["alpha_pattern"] = patterns_to_json(alphas);
}

// The embedding and the head both get trained rows, since otherwise the model could read a new token but never write
// it.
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

void describe_trained_tokens(const AdapterStyle& style, OrderedJson& config) {
  if (style.embedding_ids.empty()) return;
  OrderedJson& indices = config["trainable_token_indices"] = {{"embed_tokens", style.embedding_ids}};
  if (!style.head_ids.empty() && !style.shared_rows) indices["lm_head"] = style.head_ids;
}

}  // namespace

double lora_scale(double alpha, int64_t lora_rank, bool rslora) {
  return alpha / (rslora ? std::sqrt(lora_rank) : static_cast<double>(lora_rank));
}

double by_pattern(const ModulePatterns& patterns, const std::string& path, double fallback,
                  std::set<std::string>* used) {
  for (const auto& [pattern, value] : patterns) {
    if (!Regex(pattern, R"((?:.*\.)?)").matches_whole(path)) continue;
    if (used != nullptr) used->insert(pattern);
    return value;
  }
  return fallback;
}

void describe_as_reward_model(OrderedJson& config) {
  config["task_type"] = "SEQ_CLS";
  OrderedJson& saved = config["modules_to_save"];
  if (std::count(saved.begin(), saved.end(), "score") == 0) saved.push_back("score");
}

void PeftAdapter::absorb(const Tensor& removed) {
  absorbed = removed;
  const double alpha_factor = config["use_rslora"] == true ? std::numbers::sqrt2 : 2;  // keeps the scale
  const auto multiply = [](OrderedJson& value, double factor) {
    value = whole_if_possible(value.get<double>() * factor);
  };
  multiply(config["r"], 2);
  multiply(config["lora_alpha"], alpha_factor);
  for (OrderedJson& lora_rank : config["rank_pattern"]) multiply(lora_rank, 2);
  for (OrderedJson& alpha : config["alpha_pattern"]) multiply(alpha, alpha_factor);
}

// Training on text alone leaves a tower's Bs at zero, and DoRA's magnitudes as they were.
bool PeftAdapter::changes_tower() const {
  const Regex idle(R"(.*(audio|\.lora_A\.|\.lora_magnitude_vector).*)");
  return std::ranges::any_of(carried, [&](const auto& tensor) {
    return !idle.matches_whole(tensor.first) && tensor.second.any().template item<bool>();
  });
}

void PeftAdapter::check_for_pictures() const {
  if (!changes_tower()) return;
  throw InputError(
      "{}: the adapter changes the vision tower, which is frozen here, so pictures would give other results than in "
      "PEFT. Merge the adapter in PEFT, and name the result as base_model.",
      weights.value().string());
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
  layout = AdapterLayout(
      model.with_module_prefix(layout.module_prefix()),
      [&](const LoraTarget& target) { return layout.shape_of(target); }, style);
  describe_trained_tokens(style, config);
}

void PeftAdapter::save(const fs::path& folder, const Tensor& flat) const {
  make_directories(folder);
  write_json(folder / kAdapterConfigFile, config);
  write_safetensors(folder / kAdapterWeightsFile, tensors_to_save(*this, flat), kPeftMetadata);
}

std::string PeftAdapter::file_sha256(const Tensor& flat) const {
  return safetensors_sha256(tensors_to_save(*this, flat), kPeftMetadata);
}

PeftAdapter new_adapter(const AdapterConfig& given, const Architecture& model, ScalarUse scalar) {
  const AdapterConfig settings = with_explicit_targets(given, model);
  TargetSelector selector(settings, model);
  std::set<std::string> used_ranks;
  std::set<std::string> used_alphas;
  std::vector<std::string> paths;
  std::vector<std::string> parameters;
  const auto choose = [&](const LoraTarget& target) -> std::optional<LoraShape> {
    const std::optional<std::string> path = selector.select(target);
    if (!path) return std::nullopt;
    (path == target.module ? paths : parameters).push_back(*path);
    const auto lora_rank =
        static_cast<int64_t>(by_pattern(settings.rank_pattern, *path, static_cast<double>(settings.r), &used_ranks));
    const double alpha = by_pattern(settings.alpha_pattern, *path, settings.alpha, &used_alphas);
    return LoraShape{lora_rank, lora_scale(alpha, lora_rank, settings.use_rslora)};
  };
  const AdapterStyle style = new_style(settings, model, scalar);
  AdapterLayout layout(model, choose, style);
  selector.refuse_unused();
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
       // Short names would match a tower too, and let PEFT load nothing, in silence, into the decoder's own class.
       {"target_modules", model.naming.towers.empty() ? settings.target_modules : paths},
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
  if (!parameters.empty())
    adapter.config["target_parameters"] = model.naming.towers.empty() ? settings.target_parameters : parameters;
  describe_trained_tokens(style, adapter.config);
  if (scalar == ScalarUse::Reward) describe_as_reward_model(adapter.config);
  if (has_own_scales(adapter)) save_with_one_scale(adapter, settings);
  return adapter;
}

PeftAdapter no_adapter(const Architecture& model) {
  return {{model, [](const LoraTarget&) { return std::nullopt; }, {}}};
}

bool has_own_scales(const PeftAdapter& adapter) {
  const double scale = config_scale(adapter.config);
  return std::ranges::any_of(adapter.layout.tensors(), [&](const AdapterTensor& b) {
    return b.scale != 0 && std::abs((b.scale / scale) - 1) > 1e-9;
  });
}

}  // namespace finetune
