#include "arch/family.h"

namespace finetune::families {

// Gemma 4's decoder with other defaults, and with neither experts nor per-layer inputs.
Family gemma4_unified_text() {
  Family family = gemma4_text();
  family.defaults = R"({"max_position_embeddings": 262144, "vocab_size": 262144, "num_attention_heads": 8,
      "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 1024, "tie_word_embeddings": true})";
  family.from_gguf = {};
  family.rewrite = [](const Fields& config, Json& values) {
    gemma4_text().rewrite(config, values);
    values.erase("hidden_size_per_layer_input");
    values.erase("enable_moe_block");
  };
  return family;
}

}  // namespace finetune::families
