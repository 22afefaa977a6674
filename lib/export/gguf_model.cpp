#include "export/gguf_model.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "export/gguf_tokenizer.h"

namespace finetune {
namespace {

const std::map<std::string, std::string>& layer_names() {
  static const std::map<std::string, std::string> names = {
      {"input_layernorm", "attn_norm"},    {"post_attention_layernorm", "ffn_norm"},
      {"self_attn.q_proj", "attn_q"},      {"self_attn.k_proj", "attn_k"},
      {"self_attn.v_proj", "attn_v"},      {"self_attn.o_proj", "attn_output"},
      {"self_attn.q_norm", "attn_q_norm"}, {"self_attn.k_norm", "attn_k_norm"},
      {"mlp.gate_proj", "ffn_gate"},       {"mlp.up_proj", "ffn_up"},
      {"mlp.down_proj", "ffn_down"}};
  return names;
}

std::string architecture_name(const Architecture& model) {
  const bool plain = model.activation == kernels::Activation::Silu && 2 * model.ropes[0].pairs() == model.head_size;
  if (plain && (model.family == "llama" || model.family == "mistral")) return "llama";
  if (plain && (model.family == "qwen2" || model.family == "qwen3")) return model.family;
  throw ConfigError(
      "--format: GGUF is written for plain Llama, Mistral and Qwen models, and this is a {}. Export it as "
      "`merged`, and run llama.cpp's convert_hf_to_gguf.py on that.",
      model.family);
}

// llama.cpp turns a Llama head's neighbours together, where Transformers turns its halves.
Tensor in_llama_cpp_order(const Tensor& rows, const std::string& module, const Architecture& model) {
  const bool turned = module == "self_attn.q_proj" || module == "self_attn.k_proj";
  if (!turned || architecture_name(model) != "llama") return rows;
  return rows.unflatten(0, {-1, 2, model.head_size / 2}).transpose(1, 2).reshape(rows.sizes());
}

// llama.cpp has no sliding window for these families, and no scaling that goes by a row's length.
int64_t faithful_context(const Architecture& model, const Config& config) {
  const int64_t whole = config.stretched(model.context);
  int64_t context = std::min(whole, model.ropes[0].usual_length);
  for (const LayerStyle& layer : model.layers) context = std::min(context, layer.window > 0 ? layer.window : context);
  if (context < whole)
    log::note("llama.cpp follows this model for {} tokens only, so that is the file's context.", context);
  return context;
}

// Any fixed scaling is a divisor for each frequency, and an amplitude. llama.cpp reads divisors for Llama alone.
void add_rope(GgufFile& file, const Architecture& model) {
  const std::string prefix = architecture_name(model) + ".rope.";
  const Rope& rope = model.ropes[0];
  file.set(prefix + "freq_base", static_cast<float>(rope.theta));
  file.set(prefix + "dimension_count", static_cast<uint32_t>(model.head_size));
  std::vector<float> divisors;
  for (int64_t pair = 0; pair < rope.pairs(); ++pair) {
    const double unscaled = std::pow(rope.theta, -static_cast<double>(pair) / static_cast<double>(rope.pairs()));
    divisors.push_back(static_cast<float>(unscaled / rope.usual.frequencies[pair]));
  }
  const auto [least, most] = std::ranges::minmax(divisors);
  if (rope.usual.amplitude == 1 && most < least * 1.0001) {
    if (most < 1.0001) return;
    file.set<std::string>(prefix + "scaling.type", "linear");
    file.set(prefix + "scaling.factor", divisors[0]);
  } else if (architecture_name(model) == "llama") {
    file.add("rope_freqs.weight", {rope.pairs()}, StoredType::Float32, [divisors] { return at::tensor(divisors); });
    file.set(prefix + "scaling.attn_factor", rope.usual.amplitude);
  } else {
    throw ConfigError(
        "--format: this model's RoPE scaling cannot be written as GGUF. Export it as `merged`, and run "
        "llama.cpp's convert_hf_to_gguf.py on that.");
  }
}

void add_shape(GgufFile& file, const Architecture& model, const Config& config) {
  const std::string name = architecture_name(model);
  for (const auto& [key, value] : {std::pair{"vocab_size", model.vocabulary},
                                   {"context_length", faithful_context(model, config)},
                                   {"embedding_length", model.hidden},
                                   {"block_count", model.depth()},
                                   {"feed_forward_length", model.projections[kDown].in},
                                   {"attention.head_count", model.heads},
                                   {"attention.head_count_kv", model.kv_heads},
                                   {"attention.key_length", model.head_size},
                                   {"attention.value_length", model.head_size}}) {
    file.set(name + "." + key, static_cast<uint32_t>(value));
  }
  file.set(name + ".attention.layer_norm_rms_epsilon", static_cast<float>(model.norm_eps));
  add_rope(file, model);
}

void add_tensors(GgufFile& file, MergedWeights& weights, StoredType type) {
  const Architecture& model = weights.architecture();
  const auto add = [&](const std::string& name, const std::string& source, const std::vector<int64_t>& shape,
                       const std::string& module) {
    file.add(name, shape, type, [&weights, source, module] {
      return in_llama_cpp_order(weights.read(source), module, weights.architecture());
    });
  };
  add("token_embd.weight", model.embedding_path() + ".weight", {model.vocabulary, model.hidden}, "");
  add("output_norm.weight", model.weight_prefix() + "norm.weight", {model.hidden}, "");
  if (!weights.tied()) add("output.weight", model.own_head_path() + ".weight", {model.vocabulary, model.hidden}, "");
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    for (const auto& [module, name] : layer_names()) {
      for (const char* kind : {".weight", ".bias"}) {
        const std::string source = model.weight_path(layer, module + kind);
        if (!weights.files().has(source)) continue;
        const std::optional<ModulePlace> place = weights.place_of(source);
        add(fmt::format("blk.{}.{}{}", layer, name, kind), source,
            place ? std::vector{place->out, place->in} : weights.files().tensor(source).sizes().vec(), module);
      }
    }
  }
}

}  // namespace

void write_gguf_model(const fs::path& path, MergedWeights& weights, const TrainedRun& run, StoredType type) {
  constexpr std::array<uint32_t, 4> kFileTypes = {0, 1, 32, 7};  // by StoredType
  const Architecture& model = weights.architecture();
  GgufFile file;
  file.set("general.architecture", architecture_name(model));
  file.set<std::string>("general.type", "model");
  file.set("general.name", fs::path(run.config().base_model).filename().string());
  file.set("general.file_type", kFileTypes.at(static_cast<size_t>(type)));
  file.set<uint32_t>("general.quantization_version", 2);
  add_shape(file, model, run.config());
  add_tokenizer(file, run);
  add_tensors(file, weights, type);
  file.write(path);
}

// Each module's scale goes into its B. An alpha of 0 then tells llama.cpp to scale no further.
void write_gguf_adapter(const fs::path& path, const Architecture& model, const AdapterValues& adapter,
                        StoredType type) {
  const AdapterStyle& style = adapter.layout->style();
  if (style.dora || style.embedding || style.head) {
    throw ConfigError(
        "--format: llama.cpp's adapters hold neither DoRA nor whole tables. Pass --format gguf to merge them in.");
  }
  GgufFile file;
  file.set("general.architecture", architecture_name(model));
  file.set<std::string>("general.type", "adapter");
  file.set<std::string>("adapter.type", "lora");
  file.set("adapter.lora.alpha", 0.0F);
  for (const ModulePlace& place : model.places({0, model.depth()})) {
    const std::optional<ops::LoraModule> module = adapter.module(place);
    if (!module) continue;
    const std::string name = fmt::format("blk.{}.{}.weight.lora_", place.layer, layer_names().at(place.name));
    file.add(name + "a", module->a.sizes().vec(), type, [a = module->a] { return a; });
    file.add(name + "b", module->b.sizes().vec(), type,
             [&model, lora = *module, place] { return in_llama_cpp_order(lora.b * lora.scale, place.name, model); });
  }
  file.write(path);
}

}  // namespace finetune
