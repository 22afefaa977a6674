#include "arch/family.h"

namespace finetune::families {
namespace {

void read_olmoe_gguf(GgufHeader& file, Json& config) {
  read_gguf_qwen_experts(file, config);
  config.erase("moe_intermediate_size");
}

}  // namespace

// OLMoE: Llama with experts, and with q and k each normalised as a whole.
Family olmoe() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "num_experts": 64,
      "num_experts_per_tok": 8})";
  family.gguf = {.name = "olmoe", .head = GgufSpec::Head::Separate, .renormalises = false};
  family.from_gguf = {.class_name = "OlmoeForCausalLM", .read = read_olmoe_gguf};
  family.layer = [](const Fields& config, const Architecture& model, int64_t /*index*/) -> Blocks {
    if (config.has("clip_qkv")) refuse_key(config, "clip_qkv");
    return {attention_block(model, {.qk_norms = QkNorms::Whole}, config.get<bool>("attention_bias", false)),
            experts_block(model, read_experts(config, "intermediate_size", config.get<bool>("norm_topk_prob", false)))};
  };
  family.finish = [](const Fields& /*config*/, Architecture& model) { model.naming.peft_rewrites_targets = true; };
  return family;
}

}  // namespace finetune::families
