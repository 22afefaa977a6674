#include "arch/family.h"

namespace finetune::families {
namespace {

// Transformers lets the published keys override its own, and may shrink the MLP as Llama's paper does.
void rewrite_lfm2_keys(const Fields& config, Json& values) {
  int64_t width = config.count(config.has("block_ff_dim") ? "block_ff_dim" : "intermediate_size");
  if (config.get<bool>("block_auto_adjust_ff_dim", true)) width = 2 * width / 3;
  if (config.get<bool>("block_auto_adjust_ff_dim", true) && config.has("block_ffn_dim_multiplier")) {
    const int64_t multiple = config.count("block_multiple_of");
    width =
        static_cast<int64_t>(std::min(config.positive("block_ffn_dim_multiplier"), 1e3) * static_cast<double>(width));
    width = (width + multiple - 1) / multiple * multiple;
  }
  values["intermediate_size"] = width;
  values["rms_norm_eps"] = config.positive("norm_eps");
  values["tie_word_embeddings"] = config.get<bool>("tie_embedding", config.get<bool>("tie_word_embeddings", true));
}

bool lfm2_attends(const Fields& config, int64_t layer) {
  if (config.has("layer_types")) return read_for_layer<std::string>(config, "layer_types", layer) == "full_attention";
  return !config.has("full_attn_idxs") ||
         std::ranges::count(config.get<std::vector<int64_t>>("full_attn_idxs"), layer) > 0;
}

BlockSpec lfm2_operator(const Fields& config, const Architecture& model, int64_t layer) {
  if (lfm2_attends(config, layer)) {
    BlockSpec block = attention_block(model, {.qk_norms = QkNorms::ByHead});
    block.projections[1].modules[0].name = "self_attn.out_proj";
    block.norms[kInnerNorms].modules[0].name = "self_attn.q_layernorm";
    block.norms[kInnerNorms].modules[1].name = "self_attn.k_layernorm";
    return block;
  }
  const bool bias = config.get<bool>("conv_bias", false);
  BlockSpec block = mixing_block(ConvolutionSpec{}, model,
                                 joined(model.hidden, bias, {{"conv.in_proj", "shortconv.in_proj", 3 * model.hidden}}),
                                 joined(model.hidden, bias, {{"conv.out_proj", "shortconv.out_proj", model.hidden}}));
  block.vectors = {taps_of(model, "conv.conv.weight", "shortconv.conv.weight", model.hidden)};
  if (bias) block.vectors.push_back({"conv.conv.bias", "shortconv.conv.bias", model.hidden});
  return block;
}

void repair_lfm2_gguf(GgufHeader& file) {
  if (auto norm = file.tensors.extract("output_norm.weight"))
    file.tensors.emplace("token_embd_norm.weight", norm.mapped());
}

void read_lfm2_gguf(GgufHeader& file, Json& config) {
  read_gguf_layer_types(file, config, "conv");
  config["conv_L_cache"] = file.model.take_count("shortconv.l_cache");
  config["norm_eps"] = config["rms_norm_eps"];
  config["block_auto_adjust_ff_dim"] = false;
}

}  // namespace

// LFM2 and 2.5: most layers have a gated short convolution in place of attention.
Family lfm2() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 128000, "num_attention_heads": 32, "num_key_value_heads": 8,
      "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3, "block_multiple_of": 256, "block_ffn_dim_multiplier": 1})";
  family.gguf = {.name = "lfm2", .final_norm = "token_embd_norm", .lists_layers = true};
  family.from_gguf = {.class_name = "Lfm2ForCausalLM", .read = read_lfm2_gguf, .repair = repair_lfm2_gguf};
  family.layer_types = {"full_attention", "conv"};
  family.rewrite = rewrite_lfm2_keys;
  family.begin = [](const Fields& config, Architecture& model) {
    model.taps = read_taps(config, "conv_L_cache");
    model.default_targets.emplace_back("in_proj");
    model.naming.final_norm = "embedding_norm";
  };
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    Blocks blocks = {lfm2_operator(config, model, index), mlp_block(model, kernels::Activation::Silu)};
    blocks[0].norms[kInputNorm].modules[0].name = "operator_norm";
    blocks[1].norms[kInputNorm].modules[0].name = "ffn_norm";
    blocks[1].projections[0].modules[0].name = "feed_forward.w1";
    blocks[1].projections[0].modules[1].name = "feed_forward.w3";
    blocks[1].projections[1].modules[0].name = "feed_forward.w2";
    return blocks;
  };
  return family;
}

}  // namespace finetune::families
