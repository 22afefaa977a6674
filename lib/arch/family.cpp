#include "arch/family.h"

#include <cmath>

#include "base/strings.h"

namespace finetune {
namespace {

NormSpec whole_norm(const char* name, const char* gguf_name, int64_t width) {
  return {width, {{name, gguf_name, width}}};
}

}  // namespace

const std::map<std::string, Family>& all_families() {
#define FINETUNE_LIST_FAMILY(type) {#type, families::type()},
  static const std::map<std::string, Family> all = {FINETUNE_FAMILIES(FINETUNE_LIST_FAMILY)};
#undef FINETUNE_LIST_FAMILY
  return all;
}

Projection joined(int64_t in, bool bias, std::vector<Module> modules) {
  Projection projection{.in = in, .bias = bias, .modules = std::move(modules)};
  for (Module& module : projection.modules)
    module.first_out = std::exchange(projection.out, projection.out + module.out);
  return projection;
}

BlockSpec attention_block(const Architecture& model, AttentionSpec spec, bool bias) {
  const int64_t q = model.heads * model.head_size;
  const int64_t kv = model.kv_heads * model.head_size;
  if (spec.scale == 0) spec.scale = 1 / std::sqrt(model.head_size);
  BlockSpec block{spec,
                  {joined(model.hidden, bias,
                          {{"self_attn.q_proj", "attn_q", q, /*rotated=*/true},
                           {"self_attn.k_proj", "attn_k", kv, /*rotated=*/true},
                           {"self_attn.v_proj", "attn_v", kv}}),
                   joined(q, bias, {{"self_attn.o_proj", "attn_output", model.hidden}})},
                  {whole_norm("input_layernorm", "attn_norm", model.hidden), {}}};
  block.projections[0].before_mixing = true;
  if (spec.sinks) block.vectors = {{"self_attn.sinks", "attn_sinks.weight", model.heads}};
  const Module q_norm{"self_attn.q_norm", "attn_q_norm", q};
  Module k_norm{"self_attn.k_norm", "attn_k_norm", kv};
  if (spec.qk_norms == QkNorms::ByHead) {  // one kernel then norms both
    k_norm.first_out = q;
    block.norms.push_back({model.head_size, {q_norm, k_norm}});
  } else if (spec.qk_norms == QkNorms::Whole) {
    block.norms.insert(block.norms.end(), {{q, {q_norm}}, {kv, {k_norm}}});
  }
  return block;
}

BlockSpec mlp_block(const Architecture& model, kernels::Activation activation, bool bias) {
  const int64_t inner = model.intermediate;
  return {MlpSpec{activation},
          {joined(model.hidden, bias, {{"mlp.gate_proj", "ffn_gate", inner}, {"mlp.up_proj", "ffn_up", inner}}),
           joined(inner, bias, {{"mlp.down_proj", "ffn_down", model.hidden}})},
          {whole_norm("post_attention_layernorm", "ffn_norm", model.hidden), {}}};
}

Blocks with_output_norms(Blocks blocks, bool keeps_input_norms) {
  std::vector<NormSpec>& attention = blocks.at(0).norms;
  std::vector<NormSpec>& mlp = blocks.at(1).norms;
  const int64_t width = attention[kInputNorm].width;
  attention[kOutputNorm] = whole_norm("post_attention_layernorm", "post_attention_norm", width);
  mlp[kInputNorm] = whole_norm("pre_feedforward_layernorm", "ffn_norm", width);
  mlp[kOutputNorm] = whole_norm("post_feedforward_layernorm", "post_ffw_norm", width);
  if (!keeps_input_norms) attention[kInputNorm] = mlp[kInputNorm] = {};
  return blocks;
}

Blocks gemma_blocks(const Fields& config, const Architecture& model, const AttentionSpec& attention) {
  return with_output_norms({attention_block(model, attention, config.get<bool>("attention_bias", false)),
                            mlp_block(model, read_activation(config, "hidden_activation", "gelu_pytorch_tanh"))},
                           /*keeps_input_norms=*/true);
}

void finish_gemma(const Fields& config, Architecture& model, int64_t depth_of_27b) {
  if (config.get<Json>("use_bidirectional_attention", Json(false)) != false)
    refuse_key(config, "use_bidirectional_attention");
  model.norm_offset = 1;
  model.embedding_scale = std::sqrt(model.hidden);
  model.logit_cap = config.get<double>("final_logit_softcapping", 0);
  // llama.cpp has no key for attention's scale, and knows the 27B model by its depth.
  const int64_t assumed = model.depth() == depth_of_27b ? model.hidden / model.heads : model.head_size;
  if (std::abs((model.attention(0).scale * std::sqrt(assumed)) - 1) > 1e-6)
    model.gguf.unsupported = "query_pre_attn_scalar";
}

Naming llava_naming() {
  return {.weight_prefix = "language_model.model.",
          .module_prefix = "model.language_model.",
          .head = "language_model.lm_head",
          .towers = {"vision_tower", "multi_modal_projector"}};
}

kernels::Activation read_activation(const Fields& config, const std::string& key, const std::string& fallback) {
  const auto name = config.get<std::string>(key, fallback);
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return kernels::Activation::GeluTanh;
  if (name == "silu" || name == "swish") return kernels::Activation::Silu;
  throw InputError("{}: {} `{}` is not supported, only silu and gelu_pytorch_tanh.", config.source(), key, name);
}

int64_t read_window(const Fields& config) {
  return config.has("sliding_window") ? config.count("sliding_window", std::nullopt, 1 << 30) : 0;
}

int64_t read_window(const Fields& config, int64_t layer, const std::function<bool()>& slides) {
  if (!config.has("sliding_window")) return 0;
  const bool listed = config.has("layer_types");
  const bool sliding =
      listed ? read_for_layer<std::string>(config, "layer_types", layer) == "sliding_attention" : slides();
  return sliding ? read_window(config) : 0;
}

void add_rope(const Fields& config, const RopeKeys& keys, Architecture& model) {
  model.ropes.push_back(read_rope(config, keys, model.head_size, model.context));
}

void refuse_key(const Fields& config, const char* key) {
  throw InputError("{}: `{}` is {}, which is not supported. Choose another base_model.", config.source(), key,
                   utf8_prefix(config.json()[key].dump(), 200));
}

}  // namespace finetune
