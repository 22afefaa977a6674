#include "arch/family.h"

namespace finetune::families {
namespace {

void read_smollm3_gguf(GgufHeader& file, Json& config) {
  for (const bool rotates : file.model.take<std::vector<bool>>("attention.rope_pattern", std::vector<bool>()))
    config["no_rope_layers"].push_back(rotates ? 1 : 0);
}

}  // namespace

// SmolLM3: Llama, but every fourth layer has no RoPE.
Family smollm3() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6,
      "tie_word_embeddings": true})";
  family.gguf = {.name = "smollm3", .interleaved_rope = true};
  family.from_gguf = {.class_name = "SmolLM3ForCausalLM", .read = read_smollm3_gguf};
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    const bool rotates = config.has("no_rope_layers") ? read_for_layer<int>(config, "no_rope_layers", index) != 0
                                                      : (index + 1) % config.count("no_rope_layer_interval", 4) != 0;
    const auto slides = [&] { return config.get<bool>("use_sliding_window", false) && !rotates; };
    AttentionSpec attention{.window = read_window(config, index, slides)};
    if (!rotates) attention.rope.reset();
    return {attention_block(model, attention, config.get<bool>("attention_bias", false)),
            mlp_block(model, read_activation(config), config.get<bool>("mlp_bias", false))};
  };
  family.finish = [](const Fields& /*config*/, Architecture& model) {
    for (int64_t index = 0; index < model.depth(); ++index) {
      if (model.attention(index)->rope.has_value() != ((index + 1) % 4 != 0)) model.gguf.unsupported = "no_rope_layers";
    }
  };
  return family;
}

}  // namespace finetune::families
