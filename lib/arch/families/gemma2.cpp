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
    return with_output_norms({attention_block(model, attention, config.get<bool>("attention_bias", false)),
                              mlp_block(model, read_activation(config, "hidden_activation", "gelu_pytorch_tanh"))},
                             /*keeps_input_norms=*/true);
  };
  family.finish = [](const Fields& config, Architecture& model) {
    if (config.get<Json>("use_bidirectional_attention", Json(false)) != false)
      refuse_key(config, "use_bidirectional_attention");
    model.norm_offset = 1;
    model.embedding_scale = std::sqrt(model.hidden);
    model.logit_cap = config.get<double>("final_logit_softcapping", 0);
    if (model.attention(0).cap == 0 || model.logit_cap == 0) model.gguf.unsupported = "lack of soft-capping";
    // llama.cpp has no key for attention's scale, and knows the 27B model by its depth.
    const int64_t assumed = model.depth() == 46 ? model.hidden / model.heads : model.head_size;
    if (std::abs((model.attention(0).scale * std::sqrt(assumed)) - 1) > 1e-6)
      model.gguf.unsupported = "query_pre_attn_scalar";
  };
  return family;
}

}  // namespace finetune::families
