#include <algorithm>
#include <array>

#include "arch/family.h"
#include "base/strings.h"

namespace finetune::families {
namespace {

void read_phi3_gguf(GgufHeader& file, Json& config) {
  if (const int64_t window = file.model.take_count("attention.sliding_window", 0); window > 0)
    config["sliding_window"] = window;
  const char* key = "original_max_position_embeddings";
  config[key] = config["rope_parameters"].value(key, config["max_position_embeddings"]);
  if (config["rope_parameters"]["rope_type"] == "yarn") file.model.refuse("rope.scaling.type", "yarn");
  const std::string name = ascii_lower(file.general.take<std::string>("name", ""));
  if (name.find("phi-3") != std::string::npos || name.find("phi3") != std::string::npos)
    file.unstripped_tokens = std::vector<std::string>{"<unk>", "<s>", "<|endoftext|>"};
}

}  // namespace

// Phi-3 and Phi-4: q, k and v are one module in the files, and so are gate and up.
Family phi3() {
  Family family;
  family.defaults = R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
      "rms_norm_eps": 1e-5})";
  family.gguf = {.name = "phi3", .scaling = GgufSpec::Scaling::LongRope};
  family.from_gguf = {.class_name = "Phi3ForCausalLM", .read = read_phi3_gguf};
  // Under a name with "Phi-3" in it, llama.cpp lets special tokens swallow the white space after them, as the tokenizer
  // does. llama.cpp then also requires all of that model's special tokens.
  family.gguf.model_name = [](const std::vector<std::string>& pieces) -> std::string {
    const auto has = [&](const char* piece) { return std::ranges::count(pieces, piece) > 0; };
    return std::ranges::all_of(std::array{"<unk>", "<s>", "</s>", "<|endoftext|>"}, has) ? "Phi-3" : "Phi";
  };
  family.partial_rope = true;
  family.layer = [](const Fields& config, const Architecture& model, int64_t /*index*/) -> Blocks {
    BlockSpec attention = attention_block(model, {.window = read_window(config)});
    BlockSpec mlp = mlp_block(model, read_activation(config));
    attention.projections[0].modules = {{"self_attn.qkv_proj", "attn_qkv", attention.projections[0].out}};
    mlp.projections[0].modules = {{"mlp.gate_up_proj", "ffn_up", mlp.projections[0].out}};
    return {attention, mlp};
  };
  family.finish = [](const Fields& config, Architecture& model) {
    model.default_targets = {"qkv_proj"};
    const auto [given, theta] = find_rope_keys(config);
    Json parameters = given.json();
    const auto type = given.get<std::string>("rope_type", given.get<std::string>("type", ""));
    if (type == "su" || type == "yarn") parameters["rope_type"] = "longrope";  // its names in early checkpoints
    add_rope(config, {{parameters, given.source()}, theta}, model);
  };
  return family;
}

}  // namespace finetune::families
