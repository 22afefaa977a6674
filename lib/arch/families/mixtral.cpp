#include "arch/family.h"

namespace finetune::families {

// Mixtral: Mistral with a mixture of experts in place of each MLP.
Family mixtral() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
      "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2})";
  family.gguf = {.name = "llama", .interleaved_rope = true, .scaling = GgufSpec::Scaling::Divisors};
  family.from_gguf = {.class_name = "MixtralForCausalLM", .read = read_gguf_experts, .marker = "expert_count"};
  family.layer = [](const Fields& config, const Architecture& model, int64_t /*index*/) -> Blocks {
    const ExpertNames names{.block = "block_sparse_moe", .modules = {"w1", "w3", "w2"}};
    return {attention_block(model, {.window = read_window(config)}),
            experts_block(model, read_experts(config, "intermediate_size", /*renormalise=*/true), names)};
  };
  family.finish = [](const Fields& /*config*/, Architecture& model) { model.naming.peft_rewrites_targets = true; };
  return family;
}

}  // namespace finetune::families
