#include "gguf/model_config.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/strings.h"

namespace finetune {
namespace {

// Llama 3's own parameters, if they give these divisors.
std::optional<Json> as_llama3_rope(const std::vector<double>& divisors, double theta, const std::string& source) {
  Json parameters = {{"rope_type", "llama3"},
                     {"factor", std::ranges::max(divisors)},
                     {"low_freq_factor", 1.0},
                     {"high_freq_factor", 4.0},
                     {"original_max_position_embeddings", 8192}};
  const Fields nothing(Json::object(), source);
  const auto speeds = [&](const Fields& fields) {
    return read_rope(nothing, {fields, theta}, 2 * std::ssize(divisors), /*context=*/1).usual.frequencies;
  };
  const std::vector<float> plain = speeds(nothing);
  const std::vector<float> scaled = speeds({parameters, source});
  for (size_t pair = 0; pair < divisors.size(); ++pair) {
    if (!(std::abs((divisors[pair] * scaled[pair] / plain[pair]) - 1) < 1e-5)) return std::nullopt;
  }
  return parameters;
}

std::vector<double> take_divisors(GgufKeys& keys, const std::string& tensor) {
  auto divisors = keys.take<std::vector<double>>(tensor);
  if (divisors.empty() || !std::ranges::all_of(divisors, [](double value) { return value > 0 && value < 1e38; }))
    keys.fail(tensor, "must hold positive numbers");
  return divisors;
}

Json as_longrope(const std::vector<double>& usual, const std::vector<double>& beyond, int64_t original, int64_t context,
                 double amplitude) {
  return {{"rope_type", "longrope"},
          {"short_factor", usual},
          {"long_factor", beyond},
          {"factor", static_cast<double>(context) / static_cast<double>(original)},
          {"original_max_position_embeddings", original},
          {"attention_factor", amplitude}};
}

// llama.cpp multiplies attn_factor by YaRN's usual amplitude, and divides by that of yarn_log_multiplier.
Json take_yarn(GgufKeys& keys, const GgufSpec& spec, double factor, double amplitude) {
  const auto gain = [&](double weight) { return factor <= 1 ? 1 : (0.1 * weight * std::log(factor)) + 1; };
  const double usual = gain(1) / gain(keys.take<double>("rope.scaling.yarn_log_multiplier", 0));
  keys.expect("rope.scaling.yarn_ext_factor", 1);
  return {{"rope_type", "yarn"},
          {"factor", factor},
          {"attention_factor", amplitude * keys.take<double>("rope.scaling.yarn_attn_factor", usual)},
          {"beta_fast", keys.take<double>("rope.scaling.yarn_beta_fast", 32)},
          {"beta_slow", keys.take<double>("rope.scaling.yarn_beta_slow", 1)},
          {"truncate", keys.take<bool>("rope.scaling.yarn_truncate", spec.scaling != GgufSpec::Scaling::AnyYarn)}};
}

// Any divisors are a longrope whose two sets of factors agree.
Json take_rope_scaling(GgufHeader& file, const GgufSpec& spec, double theta, int64_t context) {
  GgufKeys& keys = file.model;
  keys.rename("rope.scale_linear", "rope.scaling.factor");
  const auto type = keys.take<std::string>("rope.scaling.type", "linear");
  const auto factor = keys.take<double>("rope.scaling.factor", 0);
  const auto amplitude = keys.take<double>("rope.scaling.attn_factor", 1);
  const int64_t original = std::max<int64_t>(keys.take_count("rope.scaling.original_context_length", context), 1);
  const bool stretched = factor != 0 && factor != 1 && type != "none";
  Json scaling = {{"rope_type", "default"}};
  if (stretched && type == "yarn") {
    scaling = take_yarn(keys, spec, factor, amplitude);
  } else if (stretched) {
    if (type != "linear") keys.refuse("rope.scaling.type", type);
    scaling = {{"rope_type", "linear"}, {"factor", factor}};
  } else if (keys.has("rope_freqs.weight")) {
    const std::vector<double> divisors = take_divisors(keys, "rope_freqs.weight");
    const std::optional<Json> named = amplitude == 1 ? as_llama3_rope(divisors, theta, file.source) : std::nullopt;
    return named.value_or(as_longrope(divisors, divisors, context, context, amplitude));
  } else if (keys.has("rope_factors_short.weight")) {
    const std::vector<double> usual = take_divisors(keys, "rope_factors_short.weight");
    return as_longrope(usual, take_divisors(keys, "rope_factors_long.weight"), original, context, amplitude);
  }
  if (amplitude != 1 && scaling["rope_type"] != "yarn") keys.refuse("rope.scaling.attn_factor", amplitude);
  if (scaling["rope_type"] == "yarn" || keys.has("attention.temperature_scale"))
    scaling["original_max_position_embeddings"] = original;
  return scaling;
}

Json take_rope(GgufHeader& file, const Family& family, int64_t head_size, int64_t context) {
  const auto theta = file.model.take<double>("rope.freq_base", 1e4);
  if (!(theta > 1)) file.model.fail("rope.freq_base", "must be above 1");
  Json rope = take_rope_scaling(file, family.gguf, theta, context);
  rope["rope_theta"] = theta;
  const int64_t rotated = file.model.take_count("rope.dimension_count", head_size, head_size);
  if (rotated % 2 != 0) file.model.fail("rope.dimension_count", "must be even");
  const double part = static_cast<double>(rotated) / static_cast<double>(head_size);
  if (family.partial_rope) {  // Transformers rounds the product down
    rope["partial_rotary_factor"] =
        part * static_cast<double>(head_size) < static_cast<double>(rotated) ? std::nextafter(part, 1.0) : part;
  } else if (rotated != head_size) {
    file.model.refuse("rope.dimension_count", rotated);
  }
  return rope;
}

// A key that has one number, or one for each layer. The tensors' shapes show whether the largest holds for all.
int64_t take_largest(GgufKeys& keys, const std::string& key, std::optional<int64_t> fallback) {
  if (const Json list = keys.peek(key); list.is_array() && !list.empty())
    keys.set(key, *std::max_element(list.begin(), list.end()));
  const int64_t value = keys.take_count(key, fallback);
  if (value == 0) keys.fail(key, "is 0");
  return value;
}

// A draft head for speculative decoding counts among the blocks, and is no part of the model.
int64_t take_depth(GgufHeader& file) {
  const int64_t blocks = file.model.take_count("block_count", std::nullopt, 1 << 10);
  const int64_t depth = blocks - file.model.take_count("nextn_predict_layers", 0, blocks);
  if (depth == 0) file.model.fail("block_count", "leaves no layer");
  for (int64_t layer = depth; layer < blocks; ++layer) file.ignore_tensors(GgufHeader::name_of(layer, ""));
  return depth;
}

Json take_usual_keys(GgufHeader& file, const Family& family) {
  GgufKeys& keys = file.model;
  const int64_t hidden = take_largest(keys, "embedding_length", std::nullopt);
  const int64_t heads = take_largest(keys, "attention.head_count", std::nullopt);
  const int64_t head_size = take_largest(keys, "attention.key_length", hidden / heads);
  const int64_t context = take_largest(keys, "context_length", std::nullopt);
  keys.expect("attention.value_length", head_size);
  keys.expect("attention.causal", true);
  keys.expect("expert_gating_func", 1);  // softmax
  for (const char* key : {"expert_weights_norm", "norm_top_k_prob"}) keys.expect(key, family.gguf.renormalises);
  const bool only_experts = file.has(0, "ffn_down_exps.weight") && !file.has(0, "ffn_down.weight");
  Json config = {{"vocab_size", file.size_of("token_embd.weight", 1)},
                 {"tie_word_embeddings", !file.tensors.contains("output.weight")},
                 {"num_hidden_layers", take_depth(file)},
                 {"hidden_size", hidden},
                 {"num_attention_heads", heads},
                 {"num_key_value_heads", take_largest(keys, "attention.head_count_kv", heads)},
                 {"head_dim", head_size},
                 {"max_position_embeddings", context},
                 {"rms_norm_eps", keys.take<double>("attention.layer_norm_rms_epsilon")},
                 {"rope_parameters", take_rope(file, family, head_size, context)}};
  config["intermediate_size"] = file.size_of(0, only_experts ? "ffn_down_exps.weight" : "ffn_down.weight", 0);
  if (file.has(0, "attn_output.bias")) config["attention_bias"] = true;
  if (file.has(0, "ffn_down.bias")) config["mlp_bias"] = true;
  if (only_experts) config["norm_topk_prob"] = family.gguf.renormalises;
  return config;
}

}  // namespace

const std::pair<const std::string, Family>& family_of_gguf(const GgufHeader& file, const std::string& architecture) {
  const std::pair<const std::string, Family>* found = nullptr;
  std::set<std::string> known;
  for (const auto& entry : all_families()) {
    const GgufReading& reading = entry.second.from_gguf;
    if (reading.class_name.empty()) continue;
    known.insert(entry.second.gguf.name);
    if (architecture != entry.second.gguf.name && architecture != reading.name_in_ollama) continue;
    const Json& marker = file.model.peek(reading.marker);
    if (reading.marker.empty() ? found == nullptr : !marker.is_null() && marker != 0) found = &entry;
  }
  if (found != nullptr) return *found;
  throw InputError("{}: the architecture `{}` is not supported. Choose a GGUF file of one of these: {}.", file.source,
                   utf8_prefix(architecture, 100), join({known.begin(), known.end()}));
}

Json read_gguf_config(GgufHeader& file, const std::string& model_type, const Family& family) {
  if (family.from_gguf.repair != nullptr) family.from_gguf.repair(file);
  for (const char* other : {"v.", "a.", "mm.", "mtp.", "model.vision_tower."}) file.ignore_tensors(other);  // Ollama's
  Json config = take_usual_keys(file, family);
  config["model_type"] = model_type;
  config["architectures"] = {family.from_gguf.class_name};
  if (family.from_gguf.read != nullptr) family.from_gguf.read(file, config);
  file.model.ignore({"vocab_size", "*feed_forward_length", "rope.scaling.finetuned", "vision*", "audio.*", "mm.*",
                     "*_token_id", "image_token_index", "tensor_data_layout", "attention.layer_norm_epsilon"});
  file.model.refuse_rest();
  return config;
}

}  // namespace finetune
