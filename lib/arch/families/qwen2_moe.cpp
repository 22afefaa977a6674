#include "arch/family.h"

namespace finetune::families {

// Qwen1.5's and Qwen2's mixtures of experts: Qwen2's attention, and beside the routed experts a shared one.
Family qwen2_moe() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 16, "sliding_window": 4096,
      "max_window_layers": 28, "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
      "shared_expert_intermediate_size": 5632})";
  family.gguf = {.name = "qwen2moe", .biases = true, .head = GgufSpec::Head::Separate, .renormalises = false};
  family.from_gguf = {.class_name = "Qwen2MoeForCausalLM", .read = read_gguf_qwen_experts};
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    const auto slides = [&] { return index % 2 == 0 && index < config.get<int64_t>("max_window_layers"); };
    const int64_t window = config.get<bool>("use_sliding_window", false) ? read_window(config, index, slides) : 0;
    BlockSpec attention = attention_block(model, {.window = window});
    attention.projections[0].bias = config.get<bool>("qkv_bias", true);
    const int64_t shared_width = config.count("shared_expert_intermediate_size", std::nullopt, 1 << 17);
    return {attention, qwen_feed_forward(config, model, index, shared_width)};
  };
  return family;
}

}  // namespace finetune::families
