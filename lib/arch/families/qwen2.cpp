#include "arch/family.h"

namespace finetune::families {

// Qwen2 and Qwen2.5: Llama with biases on q, k and v.
Family qwen2() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096,
      "max_window_layers": 28})";
  family.gguf = {.name = "qwen2", .biases = true};
  family.from_gguf = {.class_name = "Qwen2ForCausalLM"};
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    const int64_t window = read_window(config, index, [&] {
      return config.get<bool>("use_sliding_window", false) && index >= config.get<int64_t>("max_window_layers");
    });
    BlockSpec attention = attention_block(model, {.window = window});
    attention.projections[0].bias = true;
    return {attention, mlp_block(model, read_activation(config))};
  };
  return family;
}

}  // namespace finetune::families
