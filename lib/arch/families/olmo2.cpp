#include "arch/family.h"

namespace finetune::families {

// OLMo 2: norms follow the blocks instead of preceding them, and q and k are each normalised as a whole.
Family olmo2() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5})";
  family.gguf = {.name = "olmo2", .head = GgufSpec::Head::Separate};
  family.from_gguf = {.class_name = "Olmo2ForCausalLM"};
  family.layer = [](const Fields& config, const Architecture& model, int64_t /*index*/) -> Blocks {
    const AttentionSpec attention{.qk_norms = QkNorms::Whole};
    return with_output_norms({attention_block(model, attention, config.get<bool>("attention_bias", false)),
                              mlp_block(model, read_activation(config))},
                             /*keeps_input_norms=*/false);
  };
  return family;
}

}  // namespace finetune::families
