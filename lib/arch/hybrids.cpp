#include <cmath>

#include "arch/family.h"
#include "kernels/delta_rule.h"

// The layers of Qwen3.5 and Qwen3-Next.
namespace finetune {
namespace {

BlockSpec delta_rule_block(const Fields& config, const Architecture& model, bool grouped) {
  const DeltaRuleSpec spec{.key_heads = config.count("linear_num_key_heads", std::nullopt, 1 << 10),
                           .value_heads = config.count("linear_num_value_heads", std::nullopt, 1 << 10),
                           .key_size = config.count("linear_key_head_dim", std::nullopt, kernels::kLargestDeltaKey),
                           .value_size = config.count("linear_value_head_dim", std::nullopt, 1 << 10),
                           .grouped = grouped};
  if (spec.value_heads % spec.key_heads != 0) config.fail("linear_num_key_heads", "must divide linear_num_value_heads");
  if (read_activation(config) != kernels::Activation::Silu) refuse_key(config, "hidden_act");  // the convolution's too
  const int64_t keys = spec.key_heads * spec.key_size;
  const int64_t values = spec.value_heads * spec.value_size;
  const int64_t convolved = (2 * keys) + values;
  const std::vector<Module> together = {{"linear_attn.in_proj_qkvz", "ssm_in", convolved + values},
                                        {"linear_attn.in_proj_ba", "ssm_ba", 2 * spec.value_heads}};
  const std::vector<Module> apart = {{"linear_attn.in_proj_qkv", "attn_qkv", convolved},
                                     {"linear_attn.in_proj_z", "attn_gate", values},
                                     {"linear_attn.in_proj_b", "ssm_beta", spec.value_heads},
                                     {"linear_attn.in_proj_a", "ssm_alpha", spec.value_heads}};
  BlockSpec block = mixing_block(spec, model, joined(model.hidden, false, grouped ? together : apart),
                                 joined(values, false, {{"linear_attn.out_proj", "ssm_out", model.hidden}}));

  // x / sqrt(sum(x^2) + 1e-6) is an RMS norm, over sqrt(size). q is divided by sqrt(size) once more.
  const auto size = static_cast<double>(spec.key_size);
  const auto unit_length = [&](double factor) -> NormSpec {
    return {.width = spec.key_size, .modules = {{.out = keys}}, .factor = factor / std::sqrt(size), .eps = 1e-6 / size};
  };
  block.norms.insert(
      block.norms.end(),
      {unit_length(1 / std::sqrt(size)),
       unit_length(1),
       {.width = spec.value_size, .modules = {{"linear_attn.norm", "ssm_norm", values}}, .has_offset = false}});
  block.vectors = {taps_of(model, "linear_attn.conv1d.weight", "ssm_conv1d.weight", convolved),
                   {"linear_attn.A_log", "ssm_a", spec.value_heads},
                   {"linear_attn.dt_bias", "ssm_dt.bias", spec.value_heads}};
  return block;
}

// Text does not tell RoPE's sections apart. Only Qwen3-Next, which has ssm_ba, keeps Transformers' order of heads.
void read_delta_rule_gguf(GgufHeader& file, Json& config) {
  GgufKeys& keys = file.model;
  read_gguf_layer_types(file, config, "linear_attention");
  const int64_t size = keys.take_count("ssm.state_size");
  const int64_t value_heads = keys.take_count("ssm.time_step_rank");
  config["linear_conv_kernel_dim"] = keys.take_count("ssm.conv_kernel");
  config["linear_key_head_dim"] = config["linear_value_head_dim"] = size;
  config["linear_num_key_heads"] = keys.take_count("ssm.group_count");
  config["linear_num_value_heads"] = value_heads;
  keys.expect("ssm.inner_size", value_heads * size);
  keys.expect("ssm.v_head_reordered", !file.has(0, "ssm_ba.weight"));
  keys.ignore({"full_attention_interval", "attention.recurrent_layers", "rope.dimension_sections", "rope.mrope_*",
               "mrope_sections"});
  if (file.has(0, "ffn_gate_inp.weight")) read_gguf_qwen_experts(file, config);
}

}  // namespace

Family hybrid_qwen() {
  Family family;
  family.partial_rope = true;
  family.layer_types = {"full_attention", "linear_attention"};
  family.begin = [](const Fields& config, Architecture& model) {
    model.taps = read_taps(config, "linear_conv_kernel_dim");
    model.norm_offset = 1;
    model.default_targets.emplace_back("in_proj_qkv");
  };
  return family;
}

GgufReading hybrid_qwen_from_gguf(const char* class_name) {
  return {.class_name = class_name, .read = read_delta_rule_gguf, .repair = [](GgufHeader& file) {
            file.rename_tensors(".ssm_dt", ".ssm_dt.bias");
          }};
}

Blocks hybrid_qwen_layer(const Fields& config, const Architecture& model, int64_t index, bool grouped,
                         BlockSpec second) {
  const bool full = config.has("layer_types")
                        ? read_for_layer<std::string>(config, "layer_types", index) == "full_attention"
                        : (index + 1) % config.count("full_attention_interval", 4) == 0;
  second.norms[kInputNorm].modules[0].gguf_name = "post_attention_norm";
  if (!full) return {delta_rule_block(config, model, grouped), second};
  return {
      attention_block(model, {.qk_norms = QkNorms::ByHead, .gated = true}, config.get<bool>("attention_bias", false)),
      second};
}

}  // namespace finetune
