#include "arch/family.h"

namespace finetune::families {

// Qwen3.5's decoder with experts, and a shared one, in every layer.
Family qwen3_5_moe_text() {
  Family family = hybrid_qwen();
  family.defaults = R"({"max_position_embeddings": 32768, "num_attention_heads": 16, "num_key_value_heads": 2,
      "head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
      "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts": 256,
      "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})";
  family.gguf = {.name = "qwen35moe", .multimodal_rope = true};
  family.from_gguf = hybrid_qwen_from_gguf("Qwen3_5MoeForCausalLM");
  family.rewrite = [](const Fields& config, Json& values) {
    values["intermediate_size"] = config.count("moe_intermediate_size");
  };
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) {
    ExpertsSpec experts = read_experts(config, "moe_intermediate_size", /*renormalise=*/true);
    experts.shared_width = config.count("shared_expert_intermediate_size", std::nullopt, 1 << 17);
    return hybrid_qwen_layer(config, model, index, /*grouped=*/false, experts_block(model, experts));
  };
  family.finish = [](const Fields& /*config*/, Architecture& model) { model.naming.vllm_takes_stacks = true; };
  return family;
}

}  // namespace finetune::families
