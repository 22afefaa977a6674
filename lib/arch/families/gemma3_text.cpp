#include <cmath>

#include "arch/family.h"

namespace finetune::families {
namespace {

constexpr int64_t kGemma3DepthOf27b = 62;

// Ollama's files leave out the published models' constants. The models with a long context scale RoPE.
void repair_gemma3_gguf(GgufHeader& file) {
  GgufKeys& keys = file.model;
  const bool is_ollamas = file.tokenizer.has("ggml.add_padding_token") || keys.has("vision.block_count") ||
                          !keys.has("attention.layer_norm_rms_epsilon");
  if (is_ollamas && keys.peek("context_length") >= 131072) keys.assume("rope.scaling.factor", 8);
  keys.rename("rope.global.freq_base", "rope.freq_base");
  keys.rename("rope.local.freq_base", "rope.freq_base_swa");
  keys.assume("rope.freq_base", 1e6);
  keys.assume("attention.layer_norm_rms_epsilon", 1e-6);
  file.tokenizer.assume("ggml.add_space_prefix", false);
}

void read_gemma3_gguf(GgufHeader& file, Json& config) {
  read_gguf_windows(file, config, 6);
  read_gguf_sliding_rope(file, config, 1e4);
  read_gemma_gguf(file, config, kGemma3DepthOf27b, /*usual_cap=*/0);
}

}  // namespace

// Gemma 3's decoder: Gemma 2 with norms on q and k in place of attention's soft cap. Five layers in six slide, with a
// RoPE of their own.
Family gemma3_text() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 131072, "vocab_size": 262208, "num_attention_heads": 8,
      "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
      "rope_theta": 1e6, "tie_word_embeddings": true})";
  family.gguf = {.name = "gemma3",
                 .window_period = 6,
                 .activation = kernels::Activation::GeluTanh,
                 .scaling = GgufSpec::Scaling::Linear};
  family.from_gguf = {.class_name = "Gemma3ForCausalLM", .read = read_gemma3_gguf, .repair = repair_gemma3_gguf};
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    const int64_t window =
        read_window(config, index, [&] { return (index + 1) % config.count("sliding_window_pattern", 6) != 0; });
    const AttentionSpec attention{.window = window,
                                  .rope = window > 0 ? 1 : 0,
                                  .qk_norms = QkNorms::ByHead,
                                  .scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar"))};
    return gemma_blocks(config, model, attention);
  };
  family.finish = [](const Fields& config, Architecture& model) {
    finish_gemma(config, model, kGemma3DepthOf27b);
    model.overflows_float16 = true;
    model.naming.classifier = "TextForSequenceClassification";
    add_rope(config, find_rope_keys(config, "full_attention"), model);
    const Fields sliding = config.object("rope_parameters").object("sliding_attention");
    add_rope(config, {sliding, config.positive("rope_local_base_freq", 1e4)}, model);
  };
  return family;
}

}  // namespace finetune::families
