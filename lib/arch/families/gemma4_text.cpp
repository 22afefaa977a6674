#include <cmath>

#include "arch/family.h"

namespace finetune::families {
namespace {

constexpr const char* kFullLayers = "full_attention";
constexpr const char* kSlidingLayers = "sliding_attention";

// Whatever layer_types says, the last layer is full.
bool gemma4_slides(const Fields& config, int64_t layer) {
  if (layer + 1 == config.count("num_hidden_layers")) return false;
  return config.has("layer_types") ? read_for_layer<std::string>(config, "layer_types", layer) == kSlidingLayers
                                   : (layer + 1) % 6 != 0;
}

// Transformers saves the full layers' sizes layer by layer, in per_layer_config. They go back to the published keys.
void gather_global_sizes(const Fields& config, Json& values) {
  if (!config.json().contains("per_layer_config")) return;
  std::map<int64_t, Json> by_layer;
  const Fields layers = config.object("per_layer_config");
  for (const auto& [layer, sizes] : layers.json().items()) by_layer[std::strtoll(layer.c_str(), nullptr, 10)] = sizes;
  const int64_t depth = config.count("num_hidden_layers", std::nullopt, 1 << 10);
  for (int64_t layer = 0; layer < depth; ++layer) {
    if (gemma4_slides(config, layer) ? !by_layer[layer].empty() : by_layer[layer] != by_layer[depth - 1])
      refuse_key(config, "per_layer_config");
  }
  Json sizes = {{"head_dim", values["head_dim"]}, {"num_key_value_heads", values["num_key_value_heads"]}};
  if (by_layer[depth - 1].is_object()) sizes.update(by_layer[depth - 1]);
  if (sizes.size() > 2) refuse_key(config, "per_layer_config");
  values["global_head_dim"] = sizes["head_dim"];
  values["num_global_key_value_heads"] = sizes["num_key_value_heads"];
  values.erase("per_layer_config");
}

int64_t first_sharing_layer(const Fields& config) {
  return config.count("num_hidden_layers") - config.get<int64_t>("num_kv_shared_layers", 0);
}

// The last layers take their keys and values from the last earlier layer of their own kind.
AttentionSpec::Keys gemma4_keys(const Fields& config, int64_t layer) {
  const int64_t first = first_sharing_layer(config);
  const auto has_alike = [&](int64_t from, int64_t end) {
    while (from < end && gemma4_slides(config, from) != gemma4_slides(config, layer)) ++from;
    return from < end;
  };
  if (layer >= first && !has_alike(0, first))
    config.fail("num_kv_shared_layers", "must leave a layer of each kind to compute the keys");
  if (layer >= first) return AttentionSpec::Keys::Taken;
  return !has_alike(layer + 1, first) && has_alike(first, config.count("num_hidden_layers"))
             ? AttentionSpec::Keys::Given
             : AttentionSpec::Keys::Own;
}

AttentionSpec gemma4_attention(const Fields& config, const Architecture& model, int64_t layer) {
  AttentionSpec spec{.qk_norms = QkNorms::ByHeadWithValues, .scale = 1, .keys = gemma4_keys(config, layer)};
  if (gemma4_slides(config, layer)) {
    spec.window = read_window(config);
    spec.rope = 1;
    return spec;
  }
  spec.head_size = config.count("global_head_dim", 512, 1 << 10);
  spec.kv_heads = config.count("num_global_key_value_heads", model.kv_heads);
  if (model.heads % spec.kv_heads != 0) config.fail("num_global_key_value_heads", "must divide num_attention_heads");
  spec.values_are_keys = config.get<bool>("attention_k_eq_v", false) && spec.keys != AttentionSpec::Keys::Taken;
  if (spec.keys != AttentionSpec::Keys::Own)
    spec.first_shared = 2 * model.kv_heads * model.head_size;  // after the sliding layers'
  return spec;
}

// Gives the MLP's block experts beside it. The block's projections and norms are then as ExpertsSpec lists them.
BlockSpec with_experts_beside(BlockSpec mlp, const Fields& config, const Architecture& model) {
  const kernels::Activation activation = std::get<MlpSpec>(mlp.kind).activation;
  const int64_t count = config.count("num_experts", std::nullopt, 1 << 12);
  const ExpertsSpec spec{
      .count = count,
      .chosen = config.count("top_k_experts", std::nullopt, std::min<int64_t>(count, kernels::kMostChosen)),
      .width = config.count("moe_intermediate_size", std::nullopt, 1 << 15),
      .renormalise = true,
      .glu = {activation},
      .beside_mlp = true};
  BlockSpec block = experts_block(
      model, spec, {.block = "", .block_in_peft = "", .router = "router.proj", .router_in_peft = "router.proj"});
  block.projections[0].role = ModuleRole::Gate;  // an ordinary linear module to PEFT
  block.projections.insert(block.projections.end(), mlp.projections.begin(), mlp.projections.end());
  block.norms = mlp.norms;
  NormSpec router = whole_norm("router", "ffn_gate_inp", model.hidden);
  router.suffix = ".scale";
  router.factor = 1 / std::sqrt(model.hidden);
  block.norms.insert(block.norms.end(),
                     {router, whole_norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2", model.hidden),
                      whole_norm("post_feedforward_layernorm_2", "post_ffw_norm_2", model.hidden),
                      whole_norm("post_feedforward_layernorm_1", "post_ffw_norm_1", model.hidden)});
  block.vectors = {{"router.per_expert_scale", "ffn_down_exps.scale", count}};
  return block;
}

Blocks gemma4_layer(const Fields& config, const Architecture& model, int64_t index) {
  const kernels::Activation activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh");
  const bool wide = config.get<bool>("use_double_wide_mlp", false) && index >= first_sharing_layer(config);
  Blocks blocks = with_output_norms(
      {attention_block(model, gemma4_attention(config, model, index), config.get<bool>("attention_bias", false)),
       mlp_block(model, activation, /*bias=*/false, (wide ? 2 : 1) * model.intermediate)},
      /*keeps_input_norms=*/true);
  if (config.get<bool>("enable_moe_block", false)) blocks[1] = with_experts_beside(blocks[1], config, model);
  if (const int64_t size = model.layer_input_size; size > 0) {
    blocks.push_back({LayerInputSpec{activation},
                      {joined(model.hidden, false, {{"per_layer_input_gate", "inp_gate", size}}),
                       joined(size, false, {{"per_layer_projection", "proj", model.hidden}})},
                      {{}, whole_norm("post_per_layer_input_norm", "post_norm", model.hidden)}});
  }
  blocks.back().vectors.push_back({"layer_scalar", "layer_output_scale.weight", 1});
  return blocks;
}

// Ollama's files call the tokenizer SentencePiece, though it goes by their merges.
void repair_gemma4_gguf(GgufHeader& file) {
  if (file.tokenizer.peek("ggml.pre") == "gemma4") file.tokenizer.set("ggml.model", "gemma4");
  file.rename_tensors(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale");
}

// llama.cpp has a divisor of 1 for each pair that turns, and a huge one for the others.
void read_proportional_rope(const GgufHeader& file, Json& rope) {
  if (!rope.contains("short_factor")) return;
  const auto divisors = rope["short_factor"].get<std::vector<double>>();
  const auto still = std::ranges::find_if(divisors, [](double divisor) { return std::abs(divisor - 1) > 1e-5; });
  if (std::any_of(still, divisors.end(), [](double divisor) { return divisor < 1e20; }))
    file.model.refuse("rope_freqs.weight", divisors);
  const double part = static_cast<double>(still - divisors.begin()) / static_cast<double>(divisors.size());
  rope = {{"rope_type", "proportional"}, {"partial_rotary_factor", part}, {"rope_theta", rope["rope_theta"]}};
}

// The usual keys give the full layers' head size. The tensors show the other sizes.
void read_gemma4_gguf(GgufHeader& file, Json& config) {
  GgufKeys& keys = file.model;
  const int64_t depth = config["num_hidden_layers"];
  read_gguf_windows(file, config, 6);
  if (config["layer_types"].back() != kFullLayers)
    keys.refuse("attention.sliding_window_pattern", config["layer_types"]);
  read_proportional_rope(file, config["rope_parameters"]);
  read_gguf_sliding_rope(file, config, 1e4);
  read_gemma_gguf(file, config, /*depth_of_27b=*/0, /*usual_cap=*/30);
  config.erase("query_pre_attn_scalar");
  config["global_head_dim"] = config["head_dim"];
  config["head_dim"] = keys.take_count("attention.key_length_swa", config["head_dim"].get<int64_t>());
  for (const char* key : {"attention.value_length_swa", "rope.dimension_count_swa"})
    keys.expect(key, config["head_dim"]);

  const int64_t shared = keys.take_count("attention.shared_kv_layers", 0, depth - 1);
  config["num_kv_shared_layers"] = shared;
  config["use_double_wide_mlp"] = file.size_of(depth - 1, "ffn_down.weight", 0) != config["intermediate_size"];
  for (int64_t layer = 0; layer < depth; ++layer) {
    if (layer >= depth - shared) {
      for (const char* unused : {"attn_k", "attn_v"}) file.ignore_tensors(GgufHeader::name_of(layer, unused));
      continue;
    }
    const bool full = config["layer_types"][layer] == kFullLayers;
    const int64_t size = std::max<int64_t>(config[full ? "global_head_dim" : "head_dim"].get<int64_t>(), 1);
    if (file.has(layer, "attn_k.weight"))
      config[full ? "num_global_key_value_heads" : "num_key_value_heads"] =
          file.size_of(layer, "attn_k.weight", 1) / size;
    if (full) config["attention_k_eq_v"] = file.has(layer, "attn_k.weight") && !file.has(layer, "attn_v.weight");
  }
  config["hidden_size_per_layer_input"] = keys.take_count("embedding_length_per_layer_input", 0);
  config["vocab_size_per_layer_input"] = config["vocab_size"];
  if (!file.has(0, "ffn_gate_inp.weight")) return;
  read_gguf_qwen_experts(file, config);
  config["enable_moe_block"] = true;
  config["top_k_experts"] = config["num_experts_per_tok"];
  config.erase("num_experts_per_tok");
}

}  // namespace

// Gemma 4's decoder. Full layers have wider heads than sliding layers. The small models share keys between layers and
// give each layer an input of its own; the large models' full layers have no v_proj; and one has experts.
Family gemma4_text() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 131072, "vocab_size": 262144, "num_attention_heads": 8,
      "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 512, "tie_word_embeddings": true,
      "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144})";
  family.gguf = {.name = "gemma4",
                 .activation = kernels::Activation::GeluTanh,
                 .scaling = GgufSpec::Scaling::Divisors,
                 .lists_layers = true};
  family.from_gguf = {.class_name = "Gemma4ForCausalLM", .read = read_gemma4_gguf, .repair = repair_gemma4_gguf};
  family.partial_rope = true;
  family.rewrite = [](const Fields& config, Json& values) {
    if (!config.get<bool>("attention_k_eq_v", false)) values.erase("num_global_key_value_heads");
    if (config.has("rope_scaling")) refuse_key(config, "rope_scaling");
    gather_global_sizes(config, values);
  };
  family.begin = [](const Fields& config, Architecture& model) {
    if (config.get<Json>("use_bidirectional_attention", Json()) == "all")
      refuse_key(config, "use_bidirectional_attention");
    if (config.get<int64_t>("hidden_size_per_layer_input", 0) == 0) return;
    model.layer_input_size = config.count("hidden_size_per_layer_input", std::nullopt, 1 << 12);
    model.layer_input_vocabulary = config.count("vocab_size_per_layer_input");
    if (model.stored_vocabulary > model.layer_input_vocabulary)
      config.fail("vocab_size_per_layer_input", "must be at least vocab_size");
    if (model.vocabulary > model.layer_input_vocabulary) {
      throw ConfigError(
          "model_parameters.new_tokens: this model has a second, frozen table of {} tokens, which cannot grow. Use "
          "the tokenizer's unused tokens instead.",
          model.layer_input_vocabulary);
    }
  };
  family.layer = gemma4_layer;
  family.finish = [](const Fields& config, Architecture& model) {
    model.embedding_scale = std::sqrt(model.hidden);
    model.logit_cap = config.get<double>("final_logit_softcapping", 0);
    if (model.logit_cap == 0) model.gguf.numbers = {{"final_logit_softcapping", 0}};  // llama.cpp's default is 30
    model.scales_layers = model.overflows_float16 = model.naming.needs_stacks = model.naming.vllm_takes_stacks = true;
    if (config.has("rope_scaling"))
      throw ConfigError("model_parameters.rope_scaling: this model's layers have two kinds of RoPE. Remove the key.");
    const Json usual = {
        {kFullLayers, {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}, {"rope_theta", 1e6}}}};
    const Fields ropes =
        config.has("rope_parameters") ? config.object("rope_parameters") : Fields(usual, config.source());
    model.ropes.push_back(read_rope(config, {ropes.object(kFullLayers), 1e6},
                                    model.attention(model.depth() - 1)->head_size, model.context));
    add_rope(config, {ropes.object(kSlidingLayers), 1e4}, model);
  };
  return family;
}

}  // namespace finetune::families
