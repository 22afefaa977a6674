#include "arch/gguf_header.h"

#include <algorithm>

#include "base/strings.h"
#include "text/tokenizers/settings.h"

namespace finetune {

GgufKeys::GgufKeys(Json& all, std::string prefix, std::string source)
    : prefix_(std::move(prefix)), source_(std::move(source)) {
  auto& keys = all.get_ref<Json::object_t&>();
  for (auto key = keys.lower_bound(prefix_); key != keys.end() && key->first.starts_with(prefix_);) {
    values_[key->first.substr(prefix_.size())] = std::move(key->second);
    key = keys.erase(key);
  }
}

const Json& GgufKeys::peek(const std::string& key) const { return tokenizers::member(values_, key.c_str()); }

int64_t GgufKeys::take_count(const std::string& key, std::optional<int64_t> fallback, int64_t most) {
  const Json value = take<Json>(key, fallback ? std::optional<Json>(*fallback) : std::nullopt);
  if (!value.is_number_integer() || value.get<double>() < 0 || value.get<double>() > static_cast<double>(most))
    fail(key, fmt::format("must be a whole number from 0 to {}", most));
  return value.get<int64_t>();
}

void GgufKeys::expect(const std::string& key, const Json& value) {
  if (const Json found = take<Json>(key, value); found != value) refuse(key, found);
}

void GgufKeys::rename(const std::string& from, const std::string& to) {
  if (has(from)) assume(to, take<Json>(from));
}

void GgufKeys::ignore(std::initializer_list<std::string_view> patterns) {
  std::erase_if(values_.get_ref<Json::object_t&>(), [&](const auto& entry) {
    const std::string& key = entry.first;
    return std::ranges::any_of(patterns, [&](std::string_view pattern) {
      if (pattern.starts_with('*')) return key.ends_with(pattern.substr(1));
      return pattern.ends_with('*') ? key.starts_with(pattern.substr(0, pattern.size() - 1)) : key == pattern;
    });
  });
}

void GgufKeys::refuse_rest() const {
  for (const auto& [key, value] : values_.get_ref<const Json::object_t&>()) {
    if (value != 0) refuse(key, value);
  }
}

void GgufKeys::fail(const std::string& key, const std::string& problem) const {
  throw InputError("{}: `{}{}` {}. The file is damaged: fetch or convert it again.", source_, prefix_, key, problem);
}

void GgufKeys::refuse(const std::string& key, const Json& value) const {
  throw InputError("{}: `{}{}` is {}, which is not supported. Choose another base_model.", source_, prefix_, key,
                   utf8_prefix(dump_json(value), 200));
}

int64_t GgufHeader::size_of(const std::string& tensor, size_t dimension) const {
  const auto found = tensors.find(tensor);
  if (found == tensors.end())
    throw InputError("{}: tensor {} is missing. Name a whole language model as base_model.", source, tensor);
  const std::vector<int64_t>& shape = found->second.shape;
  return dimension < shape.size() ? shape[shape.size() - 1 - dimension] : 1;
}

void GgufHeader::rename_tensors(std::string_view old_end, std::string_view new_end) {
  GgufTensors renamed;
  for (const auto& [name, tensor] : tensors) {
    if (name.ends_with(old_end)) renamed[name.substr(0, name.size() - old_end.size()).append(new_end)] = tensor;
  }
  std::erase_if(tensors, [&](const auto& entry) { return entry.first.ends_with(old_end); });
  tensors.merge(renamed);
  if (!renamed.empty())
    throw InputError("{}: tensor {} is there twice. Convert the model again.", source, renamed.begin()->first);
}

void GgufHeader::ignore_tensors(std::string_view prefix) {
  std::erase_if(tensors, [&](const auto& entry) { return entry.first.starts_with(prefix); });
}

void GgufHeader::assume_splitter(const std::string& name) {
  if (!tokenizer.has("ggml.pre") || tokenizer.peek("ggml.pre") == "default") tokenizer.set("ggml.pre", name);
}

void read_gguf_windows(GgufHeader& file, Json& config, int64_t period) {
  const std::string key = "attention.sliding_window_pattern";
  const int64_t window = file.model.take_count("attention.sliding_window", 0);
  const int64_t depth = config["num_hidden_layers"];
  Json listed;
  if (file.model.peek(key).is_array()) {
    listed = file.model.take<Json>(key);
    if (std::ssize(listed) < depth) file.model.fail(key, "must have an entry for every layer");
  } else {
    period = file.model.take_count(key, period);
  }
  for (int64_t layer = 0; layer < depth; ++layer) {
    const bool slides =
        listed.is_array() ? listed[layer] != false && listed[layer] != 0 : period == 0 || (layer + 1) % period != 0;
    config["layer_types"].push_back(slides && window > 0 ? "sliding_attention" : "full_attention");
  }
  if (window > 0) config["sliding_window"] = window;
}

void read_gguf_sliding_rope(GgufHeader& file, Json& config, double theta) {
  const Json sliding = {{"rope_type", "default"}, {"rope_theta", file.model.take<double>("rope.freq_base_swa", theta)}};
  config["rope_parameters"] = {{"full_attention", config["rope_parameters"]}, {"sliding_attention", sliding}};
}

void read_gguf_layer_types(const GgufHeader& file, Json& config, const char* other) {
  for (int64_t layer = 0; layer < config["num_hidden_layers"]; ++layer)
    config["layer_types"].push_back(file.has(layer, "attn_output.weight") ? "full_attention" : other);
}

void read_gguf_experts(GgufHeader& file, Json& config) {
  config["num_local_experts"] = file.model.take_count("expert_count");
  config["num_experts_per_tok"] = file.model.take_count("expert_used_count");
}

void read_gguf_qwen_experts(GgufHeader& file, Json& config) {
  config["num_experts"] = file.model.take_count("expert_count");
  config["num_experts_per_tok"] = file.model.take_count("expert_used_count");
  config["moe_intermediate_size"] = file.size_of(0, "ffn_down_exps.weight", 0);
  if (file.has(0, "ffn_down_shexp.weight"))
    config["shared_expert_intermediate_size"] = file.size_of(0, "ffn_down_shexp.weight", 0);
}

}  // namespace finetune
