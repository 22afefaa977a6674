#include "arch/family.h"

namespace finetune::families {
namespace {

void read_olmo3_gguf(GgufHeader& file, Json& config) {
  read_gguf_windows(file, config, 4);
  read_gguf_sliding_rope(file, config, config["rope_parameters"]["rope_theta"]);
}

}  // namespace

// OLMo 3: OLMo 2, but three layers in four slide, with a RoPE of their own.
Family olmo3() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096,
      "rope_theta": 5e5})";
  family.gguf = {.name = "olmo2", .window_period = 4, .head = GgufSpec::Head::Separate};
  family.from_gguf = {.class_name = "Olmo3ForCausalLM", .read = read_olmo3_gguf, .marker = "attention.sliding_window"};
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    const int64_t window = read_window(config, index, [&] { return (index + 1) % 4 != 0; });
    const AttentionSpec attention{.window = window, .rope = window > 0 ? 1 : 0, .qk_norms = QkNorms::Whole};
    return with_output_norms({attention_block(model, attention, config.get<bool>("attention_bias", false)),
                              mlp_block(model, read_activation(config))},
                             /*keeps_input_norms=*/false);
  };
  family.finish = [](const Fields& config, Architecture& model) {
    add_rope(config, find_rope_keys(config, "full_attention"), model);
    add_rope(config, {config.object("rope_parameters").object("sliding_attention"), 5e5}, model);
  };
  return family;
}

}  // namespace finetune::families
