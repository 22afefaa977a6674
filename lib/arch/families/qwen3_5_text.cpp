#include "arch/family.h"

namespace finetune::families {

// The decoder of Qwen3.5, 3.6 and 3.8: three layers of the gated delta rule to each of gated attention.
Family qwen3_5_text() {
  Family family = hybrid_qwen();
  family.defaults = R"({"max_position_embeddings": 32768, "num_attention_heads": 16, "num_key_value_heads": 4,
      "head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
      "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32})";
  family.gguf = {.name = "qwen35", .multimodal_rope = true};
  family.from_gguf = hybrid_qwen_from_gguf("Qwen3_5ForCausalLM");
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) {
    return hybrid_qwen_layer(config, model, index, /*grouped=*/false, mlp_block(model, read_activation(config)));
  };
  return family;
}

}  // namespace finetune::families
