#include <algorithm>

#include "arch/family.h"

// The blocks of the families that are mixtures of experts.
namespace finetune {

ExpertsSpec read_experts(const Fields& config, const char* width_key, bool renormalise) {
  const int64_t count =
      config.count(config.has("num_local_experts") ? "num_local_experts" : "num_experts", {}, 1 << 12);
  return {.count = count,
          .chosen = config.count("num_experts_per_tok", std::nullopt, std::min<int64_t>(count, kernels::kMostChosen)),
          .width = config.count(width_key, std::nullopt, 1 << 15),
          .renormalise = renormalise,
          .glu = {read_activation(config)}};
}

BlockSpec experts_block(const Architecture& model, const ExpertsSpec& spec, const ExpertNames& names) {
  const auto within = [](const std::string& block, const std::string& name) {
    return block.empty() ? name : block + "." + name;
  };
  const auto in_files = [&](const std::string& name) { return within(names.block, name); };
  const auto in_peft = [&](const std::string& name) { return within(names.block_in_peft, name); };
  const auto expert = [&](size_t index) { return in_files("experts.{}." + names.modules.at(index)); };
  const auto with_role = [](ModuleRole role, Projection projection, ExpertStack stack = {}) {
    projection.role = role;
    projection.stack = std::move(stack);
    return projection;
  };
  const Module router{.name = in_files(names.router),
                      .gguf_name = "ffn_gate_inp",
                      .out = spec.count,
                      .name_in_peft = in_peft(names.router_in_peft)};
  BlockSpec block = mlp_block(model, spec.glu.activation);
  block.kind = spec;
  block.projections = {
      with_role(ModuleRole::Router, joined(model.hidden, false, {router})),
      with_role(ModuleRole::Experts,
                joined(model.hidden, false,
                       {{expert(0), "ffn_gate_exps", spec.width}, {expert(1), "ffn_up_exps", spec.width}}),
                {spec.count, in_peft("experts.gate_up_proj"), in_files(names.stacks[0])}),
      with_role(ModuleRole::Experts, joined(spec.width, false, {{expert(2), "ffn_down_exps", model.hidden}}),
                {spec.count, in_peft("experts.down_proj"), in_files(names.stacks[1])})};
  if (spec.shared_width == 0) return block;

  const auto shared = [&](const std::string& name, int64_t out) {
    return Module{in_files("shared_expert." + name + "_proj"), "ffn_" + name + "_shexp", out};
  };
  block.projections.insert(
      block.projections.end(),
      {with_role(ModuleRole::Gate,
                 joined(model.hidden, false, {{in_files("shared_expert_gate"), "ffn_gate_inp_shexp", 1}})),
       joined(model.hidden, false, {shared("gate", spec.shared_width), shared("up", spec.shared_width)}),
       joined(spec.shared_width, false, {shared("down", model.hidden)})});
  return block;
}

BlockSpec qwen_feed_forward(const Fields& config, const Architecture& model, int64_t index, int64_t shared_width) {
  const auto dense = config.get<std::vector<int64_t>>("mlp_only_layers", std::vector<int64_t>());
  if (std::ranges::count(dense, index) > 0 || (index + 1) % config.count("decoder_sparse_step", 1) != 0)
    return mlp_block(model, read_activation(config));
  ExpertsSpec spec = read_experts(config, "moe_intermediate_size", config.get<bool>("norm_topk_prob", false));
  spec.shared_width = shared_width;
  return experts_block(model, spec);
}

}  // namespace finetune
