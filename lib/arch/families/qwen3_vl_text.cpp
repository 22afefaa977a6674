#include "arch/family.h"

namespace finetune::families {

// Qwen3-VL's decoder: Qwen3 with no sliding layers.
Family qwen3_vl_text() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 128000, "num_key_value_heads": 32, "head_dim": 128,
      "rope_theta": 5e5})";
  family.gguf = {.name = "qwen3vl", .multimodal_rope = true};
  family.from_gguf = {.class_name = "Qwen3ForCausalLM",
                      .read = [](GgufHeader& file, Json& config) { read_qwen3_vl_gguf(file, config, "qwen3"); }};
  family.layer_types = {"full_attention"};
  family.layer = [](const Fields& config, const Architecture& model, int64_t /*index*/) -> Blocks {
    return {attention_block(model, {.qk_norms = QkNorms::ByHead}, config.get<bool>("attention_bias", false)),
            mlp_block(model, read_activation(config))};
  };
  return family;
}

}  // namespace finetune::families
