#include "arch/family.h"

namespace finetune::families {
namespace {

void repair_gpt_oss_gguf(GgufHeader& file) {
  file.model.assume("rope.scaling.type", "yarn");
  file.assume_splitter("gpt-4o");
  file.rename_tensors(".attn_out.weight", ".attn_output.weight");
  file.rename_tensors(".attn_out.bias", ".attn_output.bias");
  file.rename_tensors(".attn_sinks", ".attn_sinks.weight");
  file.rename_tensors(".ffn_norm.weight", ".post_attention_norm.weight");
}

void read_gpt_oss_gguf(GgufHeader& file, Json& config) {
  read_gguf_windows(file, config, 2);
  read_gguf_experts(file, config);
  file.model.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"]);
}

}  // namespace

// gpt-oss: attention with sinks, which slides in every other layer; experts with a clamped GLU; and biases everywhere.
Family gpt_oss() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64,
      "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000, "num_local_experts": 128,
      "num_experts_per_tok": 4, "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
      "original_max_position_embeddings": 4096}})";
  family.gguf = {.name = "gpt-oss",
                 .biases = true,
                 .window_period = 2,
                 .scaling = GgufSpec::Scaling::AnyYarn,
                 .head = GgufSpec::Head::Separate};
  family.from_gguf = {.class_name = "GptOssForCausalLM",
                      .read = read_gpt_oss_gguf,
                      .repair = repair_gpt_oss_gguf,
                      .name_in_ollama = "gptoss"};
  family.layer = [](const Fields& config, const Architecture& model, int64_t index) -> Blocks {
    const AttentionSpec attention{.window = read_window(config, index, [&] { return index % 2 == 0; }), .sinks = true};
    ExpertsSpec spec = read_experts(config, "intermediate_size", /*renormalise=*/true);
    spec.glu = {.clamped = true};
    BlockSpec experts = experts_block(model, spec, {.router = "router", .router_in_peft = "router"});
    experts.norms[kInputNorm].modules[0].gguf_name = "post_attention_norm";
    for (Projection& projection : experts.projections) {
      projection.bias = true;
      projection.stack.transposed = projection.stack.interleaved = projection.role == ModuleRole::Experts;
    }
    return {attention_block(model, attention, config.get<bool>("attention_bias", true)), experts};
  };
  family.finish = [](const Fields& /*config*/, Architecture& model) {
    model.naming.needs_stacks = model.naming.vllm_takes_stacks = true;
    model.overflows_float16 = true;
  };
  return family;
}

}  // namespace finetune::families
