#include "arch/family.h"

namespace finetune::families {

// Mistral: Llama with a sliding window.
Family mistral() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096})";
  family.gguf = {.name = "llama", .interleaved_rope = true, .scaling = GgufSpec::Scaling::Divisors};
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    return {attention_block(model, {.window = read_window(config, index, [] { return true; })}),
            mlp_block(model, read_activation(config))};
  };
  return family;
}

}  // namespace finetune::families
