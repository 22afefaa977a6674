#include "arch/family.h"

namespace finetune::families {

// Qwen3: Llama with a norm on each head of q and k.
Family qwen3() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096,
      "max_window_layers": 28, "head_dim": 128})";
  family.gguf = {.name = "qwen3"};
  family.from_gguf = {.class_name = "Qwen3ForCausalLM"};
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    const int64_t window = read_window(config, index, [&] {
      return config.get<bool>("use_sliding_window", false) && index >= config.get<int64_t>("max_window_layers");
    });
    const AttentionSpec attention{.window = window, .qk_norms = QkNorms::ByHead};
    return {attention_block(model, attention, config.get<bool>("attention_bias", false)),
            mlp_block(model, read_activation(config))};
  };
  return family;
}

}  // namespace finetune::families
