#include "arch/family.h"

namespace finetune::families {
namespace {

void repair_ministral3_gguf(GgufHeader& file) {
  GgufKeys& keys = file.model;
  keys.rename("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast");
  keys.rename("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow");
  keys.rename("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier");
  keys.rename("rope.scaling_beta", "attention.temperature_scale");
  keys.expect("rope.scaling.mscale", 1);
  keys.ignore({"spatial_merge_size"});
  file.assume_splitter("tekken");
}

// Mistral Small 3 has this architecture too, without the gain on its queries.
void read_ministral3_gguf(GgufHeader& file, Json& config) {
  Json& rope = config["rope_parameters"];
  rope["llama_4_scaling_beta"] = file.model.take<double>("attention.temperature_scale", 0);
  rope.emplace("original_max_position_embeddings", config["max_position_embeddings"]);
}

}  // namespace

// Ministral 3's decoder: Mistral with YaRN, and queries that grow with their position.
Family ministral3() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 262144, "vocab_size": 131072, "num_key_value_heads": 8,
      "head_dim": 128, "rms_norm_eps": 1e-5,
      "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
                          "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}})";
  family.gguf = {.name = "mistral3", .interleaved_rope = true};
  family.from_gguf = {
      .class_name = "Ministral3ForCausalLM", .read = read_ministral3_gguf, .repair = repair_ministral3_gguf};
  family.layer = [](const Fields& config, const Architecture& model, int64_t /*index*/) -> Blocks {
    return {attention_block(model, {.window = read_window(config)}), mlp_block(model, read_activation(config))};
  };
  family.finish = [](const Fields& config, Architecture& model) {
    const Fields rope = find_rope_keys(config).parameters;
    model.query_gain = rope.get<double>("llama_4_scaling_beta", 0);
    model.query_period = rope.count("original_max_position_embeddings", model.context, 1 << 30);
  };
  return family;
}

}  // namespace finetune::families
