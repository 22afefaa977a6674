#include <cmath>

#include "arch/family.h"

namespace finetune::families {

// Gemma 2: norms on both sides of each block, soft caps on scores and logits, and every other layer slides.
Family gemma2() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 8192, "vocab_size": 256000, "num_attention_heads": 8,
      "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
      "attn_logit_softcapping": 50, "final_logit_softcapping": 30, "tie_word_embeddings": true})";
  family.gguf = {.name = "gemma2",
                 .window_period = 2,
                 .activation = kernels::Activation::GeluTanh,
                 .scaling = GgufSpec::Scaling::Linear,
                 .head = GgufSpec::Head::Tied};
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    const AttentionSpec attention{.window = read_window(config, index, [&] { return index % 2 == 0; }),
                                  .scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar")),
                                  .cap = config.get<double>("attn_logit_softcapping", 0)};
    return gemma_blocks(config, model, attention);
  };
  family.finish = [](const Fields& config, Architecture& model) {
    finish_gemma(config, model, /*depth_of_27b=*/46);
    const bool capped = model.attention(0)->cap != 0 && model.logit_cap != 0;
    if (!capped && model.gguf.unsupported.empty()) model.gguf.unsupported = "lack of soft-capping";
  };
  return family;
}

}  // namespace finetune::families
