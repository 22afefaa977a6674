#include "arch/family.h"

namespace finetune::families {

// Qwen3's mixtures of experts: Qwen3's attention, and experts in most or all layers.
Family qwen3_moe() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096,
      "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768})";
  family.gguf = {.name = "qwen3moe"};
  family.from_gguf = {.class_name = "Qwen3MoeForCausalLM", .read = read_gguf_qwen_experts};
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    const int64_t window = config.get<bool>("use_sliding_window", false) ? read_window(config) : 0;
    const AttentionSpec attention{.window = window, .qk_norms = QkNorms::ByHead};
    return {attention_block(model, attention, config.get<bool>("attention_bias", false)),
            qwen_feed_forward(config, model, index, /*shared_width=*/0)};
  };
  family.finish = [](const Fields& /*config*/, Architecture& model) { model.naming.peft_rewrites_targets = true; };
  return family;
}

}  // namespace finetune::families
