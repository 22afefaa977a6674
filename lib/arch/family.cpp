#include "arch/family.h"

#include <cmath>

#include "base/strings.h"
#include "kernels/convolution.h"

namespace finetune {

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

NormSpec whole_norm(const char* name, const char* gguf_name, int64_t width) {
  return {width, {{name, gguf_name, width}}};
}

BlockSpec mixing_block(const decltype(BlockSpec::kind)& kind, const Architecture& model, Projection in,
                       Projection out) {
  in.before_mixing = true;
  return {kind, {std::move(in), std::move(out)}, {whole_norm("input_layernorm", "attn_norm", model.hidden), {}}};
}

BlockSpec attention_block(const Architecture& model, AttentionSpec spec, bool bias) {
  if (spec.head_size == 0) spec.head_size = model.head_size;
  if (spec.kv_heads == 0) spec.kv_heads = model.kv_heads;
  if (spec.scale == 0) spec.scale = 1 / std::sqrt(spec.head_size);
  const int64_t q = model.heads * spec.head_size;
  const int64_t kv = spec.kv_heads * spec.head_size;
  const bool takes_keys = spec.keys == AttentionSpec::Keys::Taken;
  std::vector<Module> modules = {{"self_attn.q_proj", "attn_q", spec.gated ? 2 * q : q, /*rotated=*/true}};
  if (!takes_keys) modules.push_back({"self_attn.k_proj", "attn_k", kv, /*rotated=*/true});
  if (!takes_keys && !spec.values_are_keys) modules.push_back({"self_attn.v_proj", "attn_v", kv});
  BlockSpec block = mixing_block(spec, model, joined(model.hidden, bias, modules),
                                 joined(q, bias, {{"self_attn.o_proj", "attn_output", model.hidden}}));
  if (spec.sinks) block.vectors = {{"self_attn.sinks", "attn_sinks.weight", model.heads}};
  if (takes_keys) block.unused = {"self_attn.k_proj", "self_attn.v_proj", "self_attn.k_norm"};

  std::vector<Module> norms = {{"self_attn.q_norm", "attn_q_norm", q}};
  if (!takes_keys) norms.push_back({"self_attn.k_norm", "attn_k_norm", kv});
  if (!takes_keys && spec.qk_norms == QkNorms::ByHeadWithValues) norms.push_back({.out = kv});
  if (spec.qk_norms == QkNorms::Whole) {
    for (const Module& norm : norms) block.norms.push_back({norm.out, {norm}});
  } else if (spec.qk_norms != QkNorms::None) {  // one kernel then norms them all
    block.norms.push_back({spec.head_size, joined(0, false, norms).modules});
  }
  return block;
}

Module taps_of(const Architecture& model, const char* name, const char* gguf_name, int64_t channels) {
  return {.name = name, .gguf_name = gguf_name, .out = channels * model.taps, .shape = {channels, 1, model.taps}};
}

int64_t read_taps(const Fields& config, const char* key) {
  const int64_t taps = config.count(key, std::nullopt, kernels::kMostTaps);
  if (taps < 2) config.fail(key, "must be at least 2");
  return taps;
}

BlockSpec mlp_block(const Architecture& model, kernels::Activation activation, bool bias, int64_t width) {
  const int64_t inner = width > 0 ? width : model.intermediate;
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
  if (std::abs((model.attention(0)->scale * std::sqrt(assumed)) - 1) > 1e-6)
    model.gguf.unsupported = "query_pre_attn_scalar";
}

void read_gemma_gguf(GgufHeader& file, Json& config, int64_t depth_of_27b, double usual_cap) {
  const int64_t by_heads = config["hidden_size"].get<int64_t>() / config["num_attention_heads"].get<int64_t>();
  config["query_pre_attn_scalar"] = config["num_hidden_layers"] == depth_of_27b ? Json(by_heads) : config["head_dim"];
  const auto cap = file.model.take<double>("final_logit_softcapping", usual_cap);
  config["final_logit_softcapping"] = cap != 0 ? Json(cap) : Json();
}

void read_qwen3_vl_gguf(GgufHeader& file, Json& config, const char* model_type) {
  config["model_type"] = model_type;
  file.model.ignore({"n_deepstack_layers", "rope.dimension_sections", "rope.mrope_*", "mrope_sections"});
}

Naming llava_naming() {
  return {.weight_prefix = "language_model.model.",
          .module_prefix = "model.language_model.",
          .head = "language_model.lm_head",
          .towers = {"vision_tower", "multi_modal_projector"}};
}

Naming nested_naming(std::vector<std::string> towers) {
  return {.weight_prefix = std::string(kNestedPrefix),
          .module_prefix = std::string(kNestedPrefix),
          .towers = std::move(towers)};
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
