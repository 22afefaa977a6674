#include "arch/family.h"

namespace finetune::families {

// Qwen3-Next: Qwen3.5's layers with experts, but for the order of the delta rule's projection.
Family qwen3_next() {
  Family family = hybrid_qwen();
  family.defaults = R"({"max_position_embeddings": 32768, "num_attention_heads": 16, "num_key_value_heads": 2,
      "head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
      "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts": 512,
      "num_experts_per_tok": 10, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
      "norm_topk_prob": true})";
  family.gguf = {.name = "qwen3next"};
  family.from_gguf = hybrid_qwen_from_gguf("Qwen3NextForCausalLM");
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) {
    const int64_t shared_width = config.count("shared_expert_intermediate_size", std::nullopt, 1 << 17);
    return hybrid_qwen_layer(config, model, index, /*grouped=*/true,
                             qwen_feed_forward(config, model, index, shared_width));
  };
  family.finish = [](const Fields& /*config*/, Architecture& model) {
    model.default_targets.back() = "in_proj_qkvz";
    model.naming.peft_rewrites_targets = true;
  };
  return family;
}

}  // namespace finetune::families
