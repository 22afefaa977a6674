#include <cmath>

#include "arch/family.h"

namespace finetune::families {
namespace {

constexpr int64_t kGemma2DepthOf27b = 46;

void read_gemma2_gguf(GgufHeader& file, Json& config) {
  file.model.assume("attention.sliding_window", 4096);
  read_gguf_windows(file, config, 2);
  file.model.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"]);
  read_gemma_gguf(file, config, kGemma2DepthOf27b, /*usual_cap=*/30);
  config["attn_logit_softcapping"] = file.model.take<double>("attn_logit_softcapping", 50);
}

}  // namespace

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
  family.from_gguf = {.class_name = "Gemma2ForCausalLM", .read = read_gemma2_gguf};
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    const AttentionSpec attention{.window = read_window(config, index, [&] { return index % 2 == 0; }),
                                  .scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar")),
                                  .cap = config.get<double>("attn_logit_softcapping", 0)};
    return gemma_blocks(config, model, attention);
  };
  family.finish = [](const Fields& config, Architecture& model) {
    finish_gemma(config, model, kGemma2DepthOf27b);
    const bool capped = model.attention(0)->cap != 0 && model.logit_cap != 0;
    if (!capped && model.gguf.unsupported.empty()) model.gguf.unsupported = "lack of soft-capping";
  };
  return family;
}

}  // namespace finetune::families
