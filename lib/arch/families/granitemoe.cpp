#include "arch/family.h"

namespace finetune::families {

// Granite's mixtures of experts: Granite's multipliers, and files that stack each layer's experts.
Family granitemoe() {
  Family family = granite();
  family.defaults = R"({"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2})";
  family.gguf.name = "granitemoe";
  family.from_gguf.class_name = "GraniteMoeForCausalLM";
  family.from_gguf.read = [](GgufHeader& file, Json& config) {
    granite().from_gguf.read(file, config);
    read_gguf_experts(file, config);
  };
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    const ExpertNames names{.block = "block_sparse_moe",
                            .block_in_peft = "block_sparse_moe",
                            .router = "router.layer",
                            .router_in_peft = "router",
                            .stacks = {"input_linear.weight", "output_linear.weight"}};
    const BlockSpec attention = granite().layer(config, model, index).front();
    BlockSpec experts = experts_block(model, read_experts(config, "intermediate_size", /*renormalise=*/true), names);
    experts.output_scale = attention.output_scale;
    return {attention, experts};
  };
  family.finish = [](const Fields& config, Architecture& model) {
    granite().finish(config, model);
    model.naming.needs_stacks = true;
  };
  return family;
}

}  // namespace finetune::families
