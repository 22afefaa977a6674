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
