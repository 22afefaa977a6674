#include "arch/architecture.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"

namespace finetune {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

std::vector<float> base_frequencies(double theta, int64_t pairs) {
  std::vector<float> frequencies;
  for (int64_t i = 0; i < pairs; ++i) {
    frequencies.push_back(1 / std::pow(static_cast<float>(theta), static_cast<float>(i) / static_cast<float>(pairs)));
  }
  return frequencies;
}

// Slows each frequency by `factor`, to the degree from 0 to 1 that degree(index, frequency) gives.
template <typename Degree>
void slow_down(std::vector<float>& frequencies, double factor, Degree degree) {
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const double share = std::clamp<double>(degree(static_cast<double>(i), frequencies[i]), 0, 1);
    frequencies[i] = static_cast<float>(frequencies[i] * (1 - share + (share / factor)));
  }
}

void scale_llama3(Rope& rope, const Fields& parameters, double trained) {
  const double low = parameters.positive("low_freq_factor");
  const double high = parameters.positive("high_freq_factor");
  slow_down(rope.usual.frequencies, parameters.positive("factor"), [&](double, double frequency) {
    return (high - (trained * frequency / kTurn)) / std::max(high - low, 1e-9);
  });
}

void scale_yarn(Rope& rope, const Fields& parameters, double trained, double factor) {
  const auto pairs = static_cast<double>(rope.pairs());
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(trained / (kTurn * times)) / std::log(rope.theta);
  };
  const bool truncate = parameters.get<bool>("truncate", true);
  const double fast = pair_that_turns(parameters.positive("beta_fast", 32));
  const double slow = pair_that_turns(parameters.positive("beta_slow", 1));
  const double low = std::max(truncate ? std::floor(fast) : fast, 0.0);
  const double high = std::min(truncate ? std::ceil(slow) : slow, (2 * pairs) - 1);
  slow_down(rope.usual.frequencies, factor,
            [&](double index, double) { return (index - low) / (high == low ? 0.001 : high - low); });

  if (truncate && parameters.positive("beta_fast", 32) == 32 && parameters.positive("beta_slow", 1) == 1) {
    rope.yarn_factor = factor;
    rope.yarn_length = static_cast<int64_t>(trained);
  }

  const auto gain = [&](double weight) { return factor <= 1 ? 1 : (0.1 * weight * std::log(factor)) + 1; };
  const auto above = parameters.get<double>("mscale", 0);
  const auto below = parameters.get<double>("mscale_all_dim", 0);
  rope.usual.amplitude = static_cast<float>(
      parameters.positive("attention_factor", above != 0 && below != 0 ? gain(above) / gain(below) : gain(1)));
}

void scale_longrope(Rope& rope, const Fields& parameters, double trained, double factor) {
  const double gain = factor <= 1 ? 1 : std::sqrt(1 + (std::log(factor) / std::log(trained)));
  rope.usual.amplitude = static_cast<float>(parameters.positive("attention_factor", gain));
  rope.usual_length = static_cast<int64_t>(trained);
  rope.beyond = rope.usual;
  for (const auto& [key, speeds] : {std::pair{"short_factor", &rope.usual}, std::pair{"long_factor", &rope.beyond}}) {
    const auto factors = parameters.get<std::vector<float>>(key);
    if (std::ssize(factors) != rope.pairs()) parameters.fail(key, fmt::format("must have {} numbers", rope.pairs()));
    for (size_t i = 0; i < factors.size(); ++i) speeds->frequencies[i] /= factors[i];
  }
}

// The supported families, with the values that Transformers gives the keys that a config.json leaves out.
const std::map<std::string, const char*>& family_defaults() {
  static const std::map<std::string, const char*> defaults = {
      {"llama", R"({"max_position_embeddings": 2048})"},
      {"mistral", R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096})"},
      {"qwen2", R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096,
                    "max_window_layers": 28})"},
      {"qwen3", R"({"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096,
                    "max_window_layers": 28, "head_dim": 128})"},
      {"phi3", R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5})"},
      {"smollm3", R"({"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6,
                      "tie_word_embeddings": true})"},
      {"granite", R"({"max_position_embeddings": 2048})"},
      {"olmo2", R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5})"},
      {"olmo3",
       R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096, "rope_theta": 5e5})"},
      {"ministral3", R"({"max_position_embeddings": 262144, "vocab_size": 131072, "num_key_value_heads": 8,
                         "head_dim": 128, "rms_norm_eps": 1e-5,
                         "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
                           "mscale_all_dim": 1, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}})"},
      {"gemma2", R"({"max_position_embeddings": 8192, "vocab_size": 256000, "num_attention_heads": 8,
                     "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
                     "attn_logit_softcapping": 50, "final_logit_softcapping": 30, "tie_word_embeddings": true})"},
      {"gemma3_text", R"({"max_position_embeddings": 131072, "vocab_size": 262208, "num_attention_heads": 8,
                          "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
                          "sliding_window": 4096, "rope_theta": 1e6, "tie_word_embeddings": true})"},
  };
  return defaults;
}

bool is_gemma(const Architecture& model) { return model.family.starts_with("gemma"); }

bool is_one_of(const Architecture& model, std::initializer_list<std::string_view> families) {
  return std::ranges::count(families, model.family) > 0;
}

std::optional<QuantizationConfig> read_stored_quantization(const Fields& file) {
  if (!file.has("quantization_config")) return std::nullopt;
  const Fields stored = file.object("quantization_config");
  const auto loads_in = [&](const std::string& key) {
    return stored.get<bool>(key, stored.get<bool>("_" + key, false));
  };
  const auto method = stored.get<std::string>("quant_method", "bitsandbytes");
  if (method != "bitsandbytes" || loads_in("load_in_4bit") == loads_in("load_in_8bit")) {
    throw InputError(
        "{}: the weights are already quantised with {}, in a form that cannot be trained here. Name the original "
        "16-bit "
        "model as base_model, and add `quantization: {{bits: 4}}`.",
        file.source(), method);
  }
  return QuantizationConfig{
      loads_in("load_in_4bit") ? 4 : 8,
      stored.get<std::string>("bnb_4bit_quant_type", "fp4") == "nf4" ? QuantType::Nf4 : QuantType::Fp4,
      stored.get<bool>("bnb_4bit_use_double_quant", false), Precision::Auto};
}

void refuse_unsupported(const Fields& file, const Fields& text, const std::string& family) {
  if (family_defaults().contains(family)) return;
  std::vector<std::string> names;
  for (const auto& [name, defaults] : family_defaults()) names.push_back(name);
  const bool experts = text.has("num_local_experts") || text.has("num_experts") || text.has("n_routed_experts");
  throw InputError("{}: model_type `{}` is {}not supported. Choose a base_model of one of these types: {}.",
                   file.source(), family, experts ? "a mixture of experts, which is " : "", join(names));
}

// Keys by which Transformers would compute something that we do not.
void refuse_other_computations(const Fields& config, const std::string& family) {
  const auto refuse = [&](const char* key) {
    throw InputError("{}: `{}` is {}, which is not supported. Choose another base_model.", config.source(), key,
                     utf8_prefix(config.json()[key].dump(), 200));
  };
  if (!config.get<bool>("is_causal", true)) refuse("is_causal");
  if (family.starts_with("gemma") && config.get<Json>("use_bidirectional_attention", Json(false)) != false)
    refuse("use_bidirectional_attention");
  if (!config.get<Json>("per_layer_config", Json()).empty()) refuse("per_layer_config");
  for (const std::string& type : config.get<std::vector<std::string>>("layer_types", std::vector<std::string>())) {
    if (type != "full_attention" && type != "sliding_attention") refuse("layer_types");
  }
}

// Keys that this model's class in Transformers passes over, though another's obeys them.
void drop_idle_keys(const Architecture& model, const std::string& source, Json& values) {
  const auto drop = [&](Json& object, const char* key, const Json& usual) {
    if (!object.contains(key) || object[key].is_null() || object[key] == usual) return;
    log::note("{}: `{}` has no effect on this type of model, as in Transformers.", source, key);
    object.erase(key);
  };
  if (model.beside_vision) drop(values, "final_logit_softcapping", 0);
  if (model.family == "phi3") return;
  drop(values, "partial_rotary_factor", 1);
  for (const char* rope : {"rope_parameters", "rope_scaling"}) {
    if (values.contains(rope)) drop(values[rope], "partial_rotary_factor", 1);
  }
}

void read_shape(const Fields& config, Architecture& model) {
  model.stored_vocabulary = config.count("vocab_size");
  model.vocabulary = model.tokenizer.vocabulary(model.stored_vocabulary);
  model.context = config.count("max_position_embeddings", std::nullopt, 1 << 30);
  model.hidden = config.count("hidden_size", std::nullopt, 1 << 16);
  model.heads = config.count("num_attention_heads", std::nullopt, 1 << 10);
  model.kv_heads = config.count("num_key_value_heads", model.heads);
  model.head_size = config.count("head_dim", model.hidden / model.heads, 1 << 10);
  model.layers.resize(config.count("num_hidden_layers", std::nullopt, 1 << 10));
  if (model.heads % model.kv_heads != 0) config.fail("num_key_value_heads", "must divide num_attention_heads");
}

ProjectionShape joined(int64_t in, bool bias, const std::vector<std::pair<std::string, int64_t>>& modules) {
  ProjectionShape shape{.in = in, .bias = bias};
  for (const auto& [name, out] : modules) {
    shape.modules.push_back({name, out, shape.out});
    shape.out += out;
  }
  return shape;
}

void read_projections(const Fields& config, Architecture& model) {
  const int64_t hidden = model.hidden;
  const int64_t inner = config.count("intermediate_size", std::nullopt, 1 << 17);
  const int64_t q = model.heads * model.head_size;
  const int64_t kv = model.kv_heads * model.head_size;
  const bool never_biased = is_one_of(model, {"mistral", "ministral3", "phi3", "qwen2"});
  const bool attention_bias = !never_biased && config.get<bool>("attention_bias", false);
  const bool mlp_bias = is_one_of(model, {"llama", "smollm3", "granite"}) && config.get<bool>("mlp_bias", false);
  model.projections = {
      joined(hidden, attention_bias || model.family == "qwen2",
             {{"self_attn.q_proj", q}, {"self_attn.k_proj", kv}, {"self_attn.v_proj", kv}}),
      joined(q, attention_bias, {{"self_attn.o_proj", hidden}}),
      joined(hidden, mlp_bias, {{"mlp.gate_proj", inner}, {"mlp.up_proj", inner}}),
      joined(inner, mlp_bias, {{"mlp.down_proj", hidden}}),
  };
  if (model.family == "phi3") {
    model.projections[kQkv] = joined(hidden, false, {{"self_attn.qkv_proj", q + (2 * kv)}});
    model.projections[kGateUp] = joined(hidden, false, {{"mlp.gate_up_proj", 2 * inner}});
  }
}

void read_norms(const Fields& config, Architecture& model) {
  const bool olmo = is_one_of(model, {"olmo2", "olmo3"});
  model.norm_eps = config.positive("rms_norm_eps", 1e-6);
  model.norm_offset = is_gemma(model) ? 1 : 0;
  model.input_norms = !olmo;
  model.branch_norms = is_gemma(model) || olmo;
  if (is_one_of(model, {"qwen3", "gemma3_text"})) model.qk_norms = QkNorms::ByHead;
  if (olmo) model.qk_norms = QkNorms::Whole;
}

void read_scales(const Fields& config, Architecture& model) {
  model.attention_scale = 1 / std::sqrt(is_gemma(model) ? config.positive("query_pre_attn_scalar") : model.head_size);
  if (is_gemma(model)) {
    model.attention_cap = model.family == "gemma2" ? config.get<double>("attn_logit_softcapping", 0) : 0;
    model.logit_cap = config.get<double>("final_logit_softcapping", 0);
    model.embedding_scale = std::sqrt(model.hidden);
  } else if (model.family == "granite") {
    model.attention_scale = config.positive("attention_multiplier", 1);
    model.embedding_scale = config.positive("embedding_multiplier", 1);
    model.branch_scale = config.positive("residual_multiplier", 1);
    model.logit_scale = 1 / config.positive("logits_scaling", 1);
  } else if (model.family == "ministral3") {
    const Fields rope = config.object(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
    model.query_gain = rope.get<double>("llama_4_scaling_beta", 0);
    model.query_period = rope.count("original_max_position_embeddings", model.context, 1 << 30);
  }
}

void read_style(const Fields& config, Architecture& model) {
  const bool gemma = is_gemma(model);
  const std::string key = gemma ? "hidden_activation" : "hidden_act";
  const auto activation = config.get<std::string>(key, gemma ? "gelu_pytorch_tanh" : "silu");
  if (activation == "gelu_pytorch_tanh" || activation == "gelu_new") {
    model.activation = kernels::Activation::GeluTanh;
  } else if (activation != "silu" && activation != "swish") {
    throw InputError("{}: {} `{}` is not supported, only silu and gelu_pytorch_tanh.", config.source(), key,
                     activation);
  }
  model.tied_head = config.get<bool>("tie_word_embeddings", false);
  for (const char* dropout : {"attention_dropout", "resid_pdrop", "embd_pdrop"}) {
    if (config.get<double>(dropout, 0) > 0)
      log::note("{}: `{}` is not applied to the frozen base.", config.source(), dropout);
  }
}

template <typename T>
T of_layer(const Fields& config, const std::string& key, int64_t layer) {
  const auto values = config.get<std::vector<T>>(key);
  if (layer >= std::ssize(values)) config.fail(key, "must have an entry for every layer");
  return values[layer];
}

bool turns(const Fields& config, const std::string& family, int64_t layer) {
  if (family != "smollm3") return true;
  if (config.has("no_rope_layers")) return of_layer<int>(config, "no_rope_layers", layer) != 0;
  return (layer + 1) % config.count("no_rope_layer_interval", 4) != 0;
}

bool slides(const Fields& config, const std::string& family, int64_t layer) {
  if (family == "llama" || family == "granite" || family == "olmo2") return false;
  if (family == "phi3" || family == "ministral3") return true;
  if (config.has("layer_types")) return of_layer<std::string>(config, "layer_types", layer) == "sliding_attention";
  if (family == "mistral") return true;
  if (family == "gemma2") return layer % 2 == 0;
  if (family == "olmo3") return (layer + 1) % 4 != 0;
  if (family == "gemma3_text") return (layer + 1) % config.count("sliding_window_pattern", 6) != 0;
  if (!config.get<bool>("use_sliding_window", false)) return false;
  return family == "smollm3" ? !turns(config, family, layer) : layer >= config.get<int64_t>("max_window_layers");
}

// Gemma 3's and OLMo 3's sliding layers have a RoPE of their own, the second.
void read_layers(const Fields& config, Architecture& model) {
  const auto add_rope = [&](const Fields& parameters, double theta) {
    model.ropes.push_back(read_rope(config, parameters, theta, model.head_size, model.context));
  };
  const Fields modern = config.object("rope_parameters");
  const bool two_ropes = is_one_of(model, {"gemma3_text", "olmo3"});
  const Fields main = two_ropes ? modern.object("full_attention") : modern;
  add_rope(config.has("rope_scaling") ? config.object("rope_scaling") : main,
           main.positive("rope_theta", config.positive("rope_theta", 1e4)));
  if (two_ropes)
    add_rope(modern.object("sliding_attention"), is_gemma(model) ? config.positive("rope_local_base_freq", 1e4) : 5e5);

  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    const bool sliding = config.has("sliding_window") && slides(config, model.family, layer);
    LayerStyle& style = model.layers[layer];
    style.window = sliding ? config.count("sliding_window", std::nullopt, 1 << 30) : 0;
    style.rope = two_ropes && sliding ? 1 : 0;
    if (!turns(config, model.family, layer)) style.rope.reset();
  }
}

}  // namespace

Rope::Speeds Rope::speeds(int64_t row_length) const {
  if (row_length <= usual_length) return usual;
  if (dynamic_factor == 0) return beyond;
  const double stretch =
      (dynamic_factor * static_cast<double>(row_length) / static_cast<double>(usual_length)) - (dynamic_factor - 1);
  const auto count = static_cast<double>(pairs());
  return {base_frequencies(theta * std::pow(stretch, count / (count - 1)), pairs())};
}

Rope read_rope(const Fields& config, const Fields& parameters, double theta, int64_t head_size, int64_t context) {
  const double part = parameters.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1));
  const auto pairs = static_cast<int64_t>(static_cast<double>(head_size) * part) / 2;
  if (pairs < 1 || part > 1) config.fail("partial_rotary_factor", "must turn at least one pair and at most the head");
  Rope rope{.theta = parameters.positive("rope_theta", theta)};
  rope.usual.frequencies = base_frequencies(rope.theta, pairs);

  const std::string key = "original_max_position_embeddings";
  const double trained = config.positive(key, parameters.positive(key, context));
  const double factor = parameters.positive("factor", static_cast<double>(context) / trained);
  auto type = parameters.get<std::string>("rope_type", parameters.get<std::string>("type", "default"));
  if (config.get<std::string>("model_type", "") == "phi3" && (type == "su" || type == "yarn")) type = "longrope";
  if (type == "linear") {
    slow_down(rope.usual.frequencies, parameters.positive("factor"), [](double, double) { return 1; });
  } else if (type == "dynamic") {
    rope.usual_length = context;
    rope.dynamic_factor = parameters.positive("factor");
  } else if (type == "llama3") {
    scale_llama3(rope, parameters, trained);
  } else if (type == "yarn") {
    scale_yarn(rope, parameters, trained, factor);
  } else if (type == "longrope") {
    scale_longrope(rope, parameters, trained, factor);
  } else if (type != "default") {
    throw InputError("{}: RoPE scaling `{}` is not supported. Those that are: linear, dynamic, llama3, yarn, longrope.",
                     parameters.source(), type);
  }
  return rope;
}

int64_t Architecture::layer_parameters() const {
  int64_t count = 0;
  for (const ProjectionShape& shape : projections) count += shape.in * shape.out;
  return count;
}

std::string Architecture::weight_path(int64_t layer, const std::string& name) const {
  return fmt::format("{}layers.{}.{}", weight_prefix(), layer, name);
}

std::string Architecture::module_path(const ModulePlace& place) const {
  return fmt::format("{}layers.{}.{}", module_prefix(), place.layer, place.name);
}

std::vector<ModulePlace> Architecture::places(LayerRange range) const {
  std::vector<ModulePlace> all;
  for (int64_t layer = range.first; layer < range.end; ++layer) {
    for (const Projection projection : kProjections) {
      const ProjectionShape& shape = projections[projection];
      for (size_t i = 0; i < shape.modules.size(); ++i)
        all.push_back({shape.modules[i], shape.in, layer, projection, i});
    }
  }
  return all;
}

void override_rope_scaling(const ModelParameters& parameters, Json& config) {
  if (parameters.rope_type.empty()) return;
  Json scaling = {{"rope_type", parameters.rope_type}, {"factor", parameters.rope_factor}};
  const Fields modern = Fields(config, "config.json").object("rope_parameters");
  for (const char* kept : {"rope_theta", "partial_rotary_factor", "llama_4_scaling_beta"}) {
    if (modern.has(kept)) scaling[kept] = modern.json()[kept];
  }
  config["rope_scaling"] = scaling;
}

Architecture read_architecture(const fs::path& folder, const ModelParameters& parameters) {
  const fs::path path = folder / "config.json";
  const Fields file(read_json(path), path.string());
  Architecture model{.family = file.get<std::string>("model_type")};
  model.beside_vision = is_one_of(model, {"gemma3", "mistral3"});
  const Fields text = model.beside_vision ? file.object("text_config") : file;
  if (model.beside_vision)
    model.family = is_gemma(model) ? "gemma3_text" : text.get<std::string>("model_type", "mistral");
  refuse_unsupported(file, text, model.family);
  model.tokenizer = add_special_tokens(folder, parameters.new_tokens);

  Json values = Json::parse(family_defaults().at(model.family));
  values.update(text.json());
  override_rope_scaling(parameters, values);
  drop_idle_keys(model, text.source(), values);
  if (model.beside_vision)
    values["tie_word_embeddings"] = file.get<bool>("tie_word_embeddings", text.get<bool>("tie_word_embeddings", true));
  model.stored_quantization = read_stored_quantization(file);
  const Fields config(values, text.source());
  refuse_other_computations(config, model.family);
  read_shape(config, model);
  read_projections(config, model);
  read_style(config, model);
  read_norms(config, model);
  read_scales(config, model);
  read_layers(config, model);
  return model;
}

}  // namespace finetune
