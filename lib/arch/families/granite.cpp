#include <cmath>

#include "arch/family.h"

namespace finetune::families {
namespace {

// A multiplier of 0 is switched off. Granite 4's dense models have the keys of layers that they lack.
void read_granite_gguf(GgufHeader& file, Json& config) {
  const auto multiplier = [&](const char* key, double usual) {
    const auto value = file.model.take<double>(key, 0);
    return value != 0 ? value : usual;
  };
  config["attention_multiplier"] = multiplier("attention.scale", 1 / std::sqrt(config["head_dim"].get<double>()));
  config["embedding_multiplier"] = multiplier("embedding_scale", 1);
  config["residual_multiplier"] = multiplier("residual_scale", 1);
  config["logits_scaling"] = multiplier("logit_scale", 1);
  file.model.expect("rope.scaling.finetuned", true);  // false: there is no RoPE
  file.model.ignore({"ssm.*"});
}

}  // namespace

// Granite: Llama with multipliers on the embedding, attention's scores, each branch and the logits.
Family granite() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 2048})";
  family.gguf = {.name = "granite", .interleaved_rope = true, .biases = true};
  family.from_gguf = {.class_name = "GraniteForCausalLM", .read = read_granite_gguf};
  family.layer = [](const Fields& config, const Architecture& model, int64_t /*index*/) -> Blocks {
    const AttentionSpec attention{.scale = config.positive("attention_multiplier", 1)};
    Blocks blocks = {attention_block(model, attention, config.get<bool>("attention_bias", false)),
                     mlp_block(model, read_activation(config), config.get<bool>("mlp_bias", false))};
    for (BlockSpec& block : blocks) block.output_scale = config.positive("residual_multiplier", 1);
    return blocks;
  };
  family.finish = [](const Fields& config, Architecture& model) {
    model.embedding_scale = config.positive("embedding_multiplier", 1);
    model.logit_scale = 1 / config.positive("logits_scaling", 1);
    model.gguf.numbers = {{"attention.scale", model.attention(0)->scale},
                          {"embedding_scale", model.embedding_scale},
                          {"residual_scale", model.layer(0).blocks[0].output_scale},
                          {"logit_scale", 1 / model.logit_scale}};
  };
  return family;
}

}  // namespace finetune::families
