#include <cmath>

#include "arch/family.h"

namespace finetune::families {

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
    finish_gemma(config, model, /*depth_of_27b=*/62);
    model.overflows_float16 = true;
    model.naming.classifier = "TextForSequenceClassification";
    add_rope(config, find_rope_keys(config, "full_attention"), model);
    const Fields sliding = config.object("rope_parameters").object("sliding_attention");
    add_rope(config, {sliding, config.positive("rope_local_base_freq", 1e4)}, model);
  };
  return family;
}

}  // namespace finetune::families
