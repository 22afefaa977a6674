#include "export/gguf_family.h"

#include <ATen/ops/tensor.h>

#include <cmath>

#include "base/error.h"
#include "base/log.h"

namespace finetune {
namespace {

struct GgufFamily {
  std::string name;
  bool turns_neighbours = false;  // RoPE pairs a head's neighbours, where Transformers pairs its halves
  bool takes_biases = false;
  int64_t window_period = 0;  // all layers slide but the last of every so many. 0: none can
};

const GgufFamily& gguf_family(const Architecture& model) {
  static const std::map<std::string, GgufFamily> families = {{"llama", {"llama", true, true}},
                                                             {"mistral", {"llama", true}},
                                                             {"ministral3", {"mistral3", true}},
                                                             {"granite", {"granite", true, true}},
                                                             {"smollm3", {"smollm3", true}},
                                                             {"qwen2", {"qwen2", false, true}},
                                                             {"qwen3", {"qwen3"}},
                                                             {"phi3", {"phi3"}},
                                                             {"olmo2", {"olmo2"}},
                                                             {"olmo3", {"olmo2", false, false, 4}},
                                                             {"gemma2", {"gemma2", false, false, 2}},
                                                             {"gemma3_text", {"gemma3", false, false, 6}}};
  return families.at(model.family);
}

// Keys under the architecture's name.
class Keys {
 public:
  Keys(GgufFile& file, const Architecture& model) : file_(file), prefix_(gguf_family(model).name + ".") {}

  void count(const char* key, int64_t value) { file_.set(prefix_ + key, static_cast<uint32_t>(value)); }
  void number(const char* key, double value) { file_.set(prefix_ + key, static_cast<float>(value)); }
  void text(const char* key, const std::string& value) { file_.set(prefix_ + key, value); }
  void vector(const char* name, const std::vector<float>& values) {
    file_.add(name, {std::ssize(values)}, StoredType::Float32, [values] { return at::tensor(values); });
  }

 private:
  GgufFile& file_;
  std::string prefix_;
};

// What llama.cpp has no key for, and takes to be as in the family's published models.
void check_fixed_parts(const Architecture& model) {
  const GgufFamily& family = gguf_family(model);
  const bool gemma = family.name.starts_with("gemma");
  if ((model.activation == kernels::Activation::GeluTanh) != gemma) refuse_gguf(model, "activation");
  if (!family.takes_biases && std::ranges::any_of(model.projections, &ProjectionShape::bias))
    refuse_gguf(model, "biases");
  const bool of_27b = model.depth() == (family.name == "gemma2" ? 46 : 62);
  const int64_t scalar = of_27b ? model.hidden / model.heads : model.head_size;
  if (gemma && std::abs((model.attention_scale * std::sqrt(scalar)) - 1) > 1e-6)
    refuse_gguf(model, "query_pre_attn_scalar");
  if (family.name == "gemma2" && (model.attention_cap == 0 || model.logit_cap == 0))
    refuse_gguf(model, "lack of soft-capping");
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    const LayerStyle& style = model.layers[layer];
    if (family.window_period > 0 && (style.window > 0) != ((layer + 1) % family.window_period != 0))
      refuse_gguf(model, "pattern of sliding windows");
    if (family.name == "smollm3" && style.rope.has_value() != ((layer + 1) % 4 != 0))
      refuse_gguf(model, "no_rope_layers");
  }
}

// For the other families llama.cpp has no sliding window, and for none a scaling that goes by a row's length.
int64_t faithful_context(const Architecture& model, const Config& config) {
  const int64_t whole = config.stretched(model.context);
  int64_t context = std::min(whole, model.ropes[0].usual_length);
  for (const LayerStyle& layer : model.layers) {
    if (layer.window > 0 && gguf_family(model).window_period == 0) context = std::min(context, layer.window);
  }
  if (context < whole)
    log::note("llama.cpp follows this model for {} tokens only, so that is the file's context.", context);
  return context;
}

// By which each frequency is slowed.
std::vector<float> rope_divisors(const Rope& rope, const Rope::Speeds& speeds) {
  std::vector<float> divisors;
  for (int64_t pair = 0; pair < rope.pairs(); ++pair) {
    const double unscaled = std::pow(rope.theta, -static_cast<double>(pair) / static_cast<double>(rope.pairs()));
    divisors.push_back(static_cast<float>(unscaled / speeds.frequencies[pair]));
  }
  return divisors;
}

// Any fixed scaling is a divisor for each frequency, and an amplitude. Only some families read divisors; the others
// need the scaling's name. Gives the context that the model was first trained on, where the scaling has one.
std::optional<int64_t> add_rope_scaling(Keys& keys, const Architecture& model) {
  const std::string& family = gguf_family(model).name;
  const Rope& rope = model.ropes[0];
  const std::vector<float> divisors = rope_divisors(rope, rope.usual);
  const auto [least, most] = std::ranges::minmax(divisors);
  if (family == "phi3" && !rope.beyond.frequencies.empty()) {
    keys.vector("rope_factors_short.weight", divisors);
    keys.vector("rope_factors_long.weight", rope_divisors(rope, rope.beyond));
    keys.number("rope.scaling.attn_factor", rope.usual.amplitude);
    return rope.usual_length;
  }
  if (rope.usual.amplitude == 1 && most < least * 1.0001) {
    if (most < 1.0001) return std::nullopt;
    keys.text("rope.scaling.type", "linear");
    keys.number("rope.scaling.factor", divisors[0]);
    return std::nullopt;
  }
  if (family == "llama") {
    keys.vector("rope_freqs.weight", divisors);
    keys.number("rope.scaling.attn_factor", rope.usual.amplitude);
    return std::nullopt;
  }
  if (rope.yarn_factor <= 1 || family.starts_with("gemma")) refuse_gguf(model, "RoPE scaling");
  keys.text("rope.scaling.type", "yarn");
  keys.number("rope.scaling.factor", rope.yarn_factor);
  // llama.cpp multiplies this by YaRN's usual amplitude.
  keys.number("rope.scaling.attn_factor", rope.usual.amplitude / (1 + (0.1 * std::log(rope.yarn_factor))));
  return rope.yarn_length;
}

void add_rope(Keys& keys, const Architecture& model) {
  keys.number("rope.freq_base", model.ropes[0].theta);
  keys.count("rope.dimension_count", 2 * model.ropes[0].pairs());
  if (model.ropes.size() > 1) keys.number("rope.freq_base_swa", model.ropes[1].theta);
  std::optional<int64_t> original = add_rope_scaling(keys, model);
  if (model.query_gain != 0) {  // whose period llama.cpp takes from the same key
    if (original.value_or(model.query_period) != model.query_period) refuse_gguf(model, "RoPE scaling");
    original = model.query_period;
    keys.number("attention.temperature_scale", model.query_gain);
  }
  if (original) keys.count("rope.scaling.original_context_length", *original);
}

void add_scales(Keys& keys, const Architecture& model) {
  keys.number("attention.layer_norm_rms_epsilon", model.norm_eps);
  if (model.attention_cap != 0) keys.number("attn_logit_softcapping", model.attention_cap);
  if (model.logit_cap != 0) keys.number("final_logit_softcapping", model.logit_cap);
  if (model.family != "granite") return;
  keys.number("attention.scale", model.attention_scale);
  keys.number("embedding_scale", model.embedding_scale);
  keys.number("residual_scale", model.branch_scale);
  keys.number("logit_scale", 1 / model.logit_scale);
}

}  // namespace

void refuse_gguf(const Architecture& model, std::string_view feature) {
  throw ConfigError("--format: llama.cpp's {} cannot follow this model's {}. Export it as `merged`.",
                    gguf_family(model).name, feature);
}

std::string gguf_architecture(const Architecture& model) { return gguf_family(model).name; }

void add_hyperparameters(GgufFile& file, const Architecture& model, const Config& config) {
  check_fixed_parts(model);
  Keys keys(file, model);
  keys.count("vocab_size", model.vocabulary);
  keys.count("context_length", faithful_context(model, config));
  keys.count("embedding_length", model.hidden);
  keys.count("block_count", model.depth());
  keys.count("feed_forward_length", model.projections[kDown].in);
  keys.count("attention.head_count", model.heads);
  keys.count("attention.head_count_kv", model.kv_heads);
  keys.count("attention.key_length", model.head_size);
  keys.count("attention.value_length", model.head_size);
  if (gguf_family(model).window_period > 0) keys.count("attention.sliding_window", model.layers[0].window);
  add_scales(keys, model);
  add_rope(keys, model);
}

std::map<std::string, std::string> gguf_layer_names(const Architecture& model) {
  return {{"input_layernorm", "attn_norm"},
          {"post_attention_layernorm", model.branch_norms ? "post_attention_norm" : "ffn_norm"},
          {"pre_feedforward_layernorm", "ffn_norm"},
          {"post_feedforward_layernorm", "post_ffw_norm"},
          {"self_attn.qkv_proj", "attn_qkv"},
          {"self_attn.q_proj", "attn_q"},
          {"self_attn.k_proj", "attn_k"},
          {"self_attn.v_proj", "attn_v"},
          {"self_attn.o_proj", "attn_output"},
          {"self_attn.q_norm", "attn_q_norm"},
          {"self_attn.k_norm", "attn_k_norm"},
          {"mlp.gate_up_proj", "ffn_up"},
          {"mlp.gate_proj", "ffn_gate"},
          {"mlp.up_proj", "ffn_up"},
          {"mlp.down_proj", "ffn_down"}};
}

Tensor in_llama_cpp_order(const Tensor& rows, const std::string& module, const Architecture& model) {
  const bool turned = module == "self_attn.q_proj" || module == "self_attn.k_proj";
  if (!turned || !gguf_family(model).turns_neighbours) return rows;
  return rows.unflatten(0, {-1, 2, model.head_size / 2}).transpose(1, 2).reshape(rows.sizes());
}

}  // namespace finetune
