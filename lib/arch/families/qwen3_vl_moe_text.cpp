#include "arch/family.h"

namespace finetune::families {

// Qwen3-VL's decoder with experts in most or all layers. The chosen experts' weights always add up to 1.
Family qwen3_vl_moe_text() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 128000, "num_key_value_heads": 16, "rope_theta": 5e5,
      "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408})";
  family.gguf = {.name = "qwen3vlmoe", .multimodal_rope = true};
  family.from_gguf = {.class_name = "Qwen3MoeForCausalLM", .read = [](GgufHeader& file, Json& config) {
                        read_qwen3_vl_gguf(file, config, "qwen3_moe");
                        read_gguf_qwen_experts(file, config);
                      }};
  family.layer_types = {"full_attention"};
  family.rewrite = [](const Fields& /*config*/, Json& values) { values["norm_topk_prob"] = true; };
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    return {attention_block(model, {.qk_norms = QkNorms::ByHead}, config.get<bool>("attention_bias", false)),
            qwen_feed_forward(config, model, index, /*shared_width=*/0)};
  };
  return family;
}

}  // namespace finetune::families
