#include <ATen/ops/tensor.h>

#include <cmath>

#include "base/log.h"
#include "export/gguf_parts.h"

namespace finetune {
namespace {

// Sets the keys that begin with the architecture's name.
struct ArchitectureKeys {
  GgufFile& file;
  std::string prefix;

  void count(const std::string& key, int64_t value) const { file.set(prefix + key, static_cast<uint32_t>(value)); }
  void number(const std::string& key, double value) const { file.set(prefix + key, static_cast<float>(value)); }
  void text(const std::string& key, const std::string& value) const { file.set(prefix + key, value); }
};

// Refuses a model that differs from its family's published models in something that llama.cpp has no key for.
void check_fixed_parts(const Architecture& model) {
  const GgufSpec& gguf = model.gguf;
  for (const MlpSpec& mlp : model.blocks_of<MlpSpec>()) {
    if (mlp.activation != gguf.activation) refuse_gguf(model, "activation");
  }
  if (const ExpertsSpec experts = model.experts(); experts.count > 0) {
    if (!experts.glu.clamped && experts.glu.activation != gguf.activation) refuse_gguf(model, "activation");
    if (experts.renormalise != gguf.renormalises) refuse_gguf(model, "norm_topk_prob");
    if (!model.blocks_of<MlpSpec>().empty()) refuse_gguf(model, "layers without experts");
  }
  if (!gguf.biases && std::ranges::any_of(model.projections(), &Projection::bias)) refuse_gguf(model, "biases");
  if (!gguf.unsupported.empty()) refuse_gguf(model, gguf.unsupported);
  for (int64_t layer = 0; layer < model.depth() && gguf.window_period > 0; ++layer) {
    if ((model.attention(layer)->window > 0) != ((layer + 1) % gguf.window_period != 0))
      refuse_gguf(model, "pattern of sliding windows");
  }
}

// The longest context over which llama.cpp computes as we do. llama.cpp has a sliding window only for families with a
// window_period or lists, and never changes RoPE's scaling with a row's length.
int64_t faithful_context(const Architecture& model, const Config& config) {
  const int64_t whole = config.stretched(model.context);
  int64_t context = std::min(whole, model.ropes[0].usual_length);
  for (const AttentionSpec& attention : model.blocks_of<AttentionSpec>()) {
    if (attention.window > 0 && model.gguf.window_period == 0 && !model.gguf.lists_layers)
      context = std::min(context, attention.window);
  }
  if (context < whole)
    log::note("llama.cpp follows this model for {} tokens only, so that is the file's context.", context);
  return context;
}

// The factor by which the scaling slows each of RoPE's frequencies. A pair that does not turn gets a huge one.
std::vector<float> rope_divisors(const Rope& rope, const Rope::Speeds& speeds) {
  std::vector<float> divisors;
  for (int64_t pair = 0; pair < rope.pairs(); ++pair) {
    const double unscaled = std::pow(rope.theta, -static_cast<double>(pair) / static_cast<double>(rope.pairs()));
    divisors.push_back(static_cast<float>(std::min(unscaled / speeds.frequencies[pair], 1e30)));
  }
  return divisors;
}

// Any fixed scaling amounts to a divisor for each frequency, and an amplitude. Only some families read divisors; the
// others need the scaling's name. Returns the context that the model was first trained on, if the scaling has one.
std::optional<int64_t> add_rope_scaling(const ArchitectureKeys& keys, const Architecture& model) {
  using enum GgufSpec::Scaling;
  const Rope& rope = model.ropes[0];
  const std::vector<float> divisors = rope_divisors(rope, rope.usual);
  const auto add_vector = [&](const char* name, const std::vector<float>& values) {
    keys.file.add(name, {std::ssize(values)}, StoredType::Float32, [values] { return at::tensor(values); });
  };
  const auto [least, most] = std::ranges::minmax(divisors);
  if (model.gguf.scaling == LongRope && !rope.beyond.frequencies.empty()) {
    add_vector("rope_factors_short.weight", divisors);
    add_vector("rope_factors_long.weight", rope_divisors(rope, rope.beyond));
    keys.number("rope.scaling.attn_factor", rope.usual.amplitude);
    return rope.usual_length;
  }
  const bool needs_divisors = model.gguf.scaling == Divisors && model.gguf.lists_layers;
  if (rope.usual.amplitude == 1 && most < least * 1.0001 && !needs_divisors) {
    if (most < 1.0001) return std::nullopt;
    keys.text("rope.scaling.type", "linear");
    keys.number("rope.scaling.factor", divisors[0]);
    return std::nullopt;
  }
  if (model.gguf.scaling == Divisors) {
    add_vector("rope_freqs.weight", divisors);
    keys.number("rope.scaling.attn_factor", rope.usual.amplitude);
    return std::nullopt;
  }
  if (rope.yarn_factor <= 1 || model.gguf.scaling == Linear || (!rope.yarn_truncates && model.gguf.scaling != AnyYarn))
    refuse_gguf(model, "RoPE scaling");
  if (!rope.yarn_truncates) log::note("llama.cpp rounds the ends of YaRN's ramp, so its results differ slightly.");
  keys.text("rope.scaling.type", "yarn");
  keys.number("rope.scaling.factor", rope.yarn_factor);
  // llama.cpp multiplies attn_factor by YaRN's usual amplitude.
  keys.number("rope.scaling.attn_factor", rope.usual.amplitude / (1 + (0.1 * std::log(rope.yarn_factor))));
  return rope.yarn_length;
}

// For a family whose layers differ in their sizes. A layer without attention has no heads.
void add_layer_lists(const ArchitectureKeys& keys, const Architecture& model) {
  std::vector<int32_t> kv_heads;
  std::vector<int32_t> widths;
  std::vector<bool> slides;
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    const AttentionSpec* attention = model.attention(layer);
    kv_heads.push_back(attention != nullptr ? static_cast<int32_t>(attention->kv_heads) : 0);
    widths.push_back(static_cast<int32_t>(model.layer(layer).blocks[1].projections.back().in));
    slides.push_back(attention != nullptr && attention->window > 0);
  }
  keys.file.set(keys.prefix + "attention.head_count_kv", kv_heads);
  keys.file.set(keys.prefix + "feed_forward_length", widths);
  const auto sliding = std::ranges::find(slides, true);
  if (sliding == slides.end()) return;
  keys.file.set(keys.prefix + "attention.sliding_window_pattern", slides);
  const AttentionSpec& attention = *model.attention(sliding - slides.begin());
  keys.count("attention.sliding_window", attention.window);
  for (const char* key : {"attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"})
    keys.count(key, attention.head_size);
  const Rope& rope = model.ropes.back();
  if (std::ranges::max(rope_divisors(rope, rope.usual)) > 1.0001 || 2 * rope.pairs() != attention.head_size)
    refuse_gguf(model, "RoPE scaling");
}

// llama.cpp takes a full layer's shared keys from the last layer that has its own, and a sliding layer's from the one
// before.
void add_shared_keys(const ArchitectureKeys& keys, const Architecture& model) {
  int64_t first = 0;
  while (first < model.depth() && model.attention(first)->keys != AttentionSpec::Keys::Taken) ++first;
  for (int64_t layer = first; layer < model.depth(); ++layer) {
    const int64_t window = model.attention(layer)->window;
    if (first < 2 || model.attention(first - (window > 0 ? 2 : 1))->window != window)
      refuse_gguf(model, "pattern of shared keys");
  }
  keys.count("attention.shared_kv_layers", model.depth() - first);
}

void add_delta_rule(const ArchitectureKeys& keys, const Architecture& model, const DeltaRuleSpec& rule) {
  if (rule.key_size != rule.value_size) refuse_gguf(model, "linear_value_head_dim");
  int64_t period = 1;
  while (period <= model.depth() && model.attention(period - 1) == nullptr) ++period;
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    if ((model.attention(layer) != nullptr) != ((layer + 1) % period == 0)) refuse_gguf(model, "layer_types");
  }
  keys.count("full_attention_interval", period);
  keys.count("ssm.conv_kernel", model.taps);
  keys.count("ssm.state_size", rule.key_size);
  keys.count("ssm.group_count", rule.key_heads);
  keys.count("ssm.time_step_rank", rule.value_heads);
  keys.count("ssm.inner_size", rule.value_heads * rule.value_size);
}

// The sizes of the layers' blocks.
void add_block_keys(const ArchitectureKeys& keys, const Architecture& model) {
  const AttentionSpec* last = model.attention(model.depth() - 1);
  const int64_t head_size = last != nullptr ? last->head_size : model.head_size;
  keys.count("attention.head_count", model.heads);
  keys.count("attention.key_length", head_size);
  keys.count("attention.value_length", head_size);
  if (last != nullptr && last->cap != 0) keys.number("attn_logit_softcapping", last->cap);
  if (model.gguf.window_period > 0) keys.count("attention.sliding_window", model.attention(0)->window);
  if (model.gguf.lists_layers) {
    add_layer_lists(keys, model);
    keys.count("embedding_length_per_layer_input", model.layer_input_size);
  } else {
    keys.count("feed_forward_length", model.intermediate);
    keys.count("attention.head_count_kv", model.kv_heads);
  }
  if (model.shared_key_width() > 0) add_shared_keys(keys, model);
  if (const ExpertsSpec experts = model.experts(); experts.count > 0) {
    keys.count("expert_count", experts.count);
    keys.count("expert_used_count", experts.chosen);
    keys.count("expert_feed_forward_length", experts.width);
    if (experts.shared_width > 0) keys.count("expert_shared_feed_forward_length", experts.shared_width);
  }
  if (const auto rules = model.blocks_of<DeltaRuleSpec>(); !rules.empty()) {
    add_delta_rule(keys, model, rules[0]);
  } else if (model.taps > 0) {
    keys.count("shortconv.l_cache", model.taps);
  }
}

}  // namespace

void refuse_gguf(const Architecture& model, std::string_view feature) {
  throw ConfigError("--format: llama.cpp's {} cannot follow this model's {}. Export it as `merged`.", model.gguf.name,
                    feature);
}

void add_hyperparameters(GgufFile& file, const Architecture& model, const Config& config) {
  check_fixed_parts(model);
  const ArchitectureKeys keys{file, model.gguf.name + "."};
  keys.count("vocab_size", model.vocabulary);
  keys.count("context_length", faithful_context(model, config));
  keys.count("embedding_length", model.hidden);
  keys.count("block_count", model.depth());
  add_block_keys(keys, model);
  keys.number("attention.layer_norm_rms_epsilon", model.norm_eps);
  if (model.logit_cap != 0) keys.number("final_logit_softcapping", model.logit_cap);
  for (const auto& [key, value] : model.gguf.numbers) keys.number(key, value);

  keys.number("rope.freq_base", model.ropes[0].theta);
  keys.count("rope.dimension_count", 2 * model.ropes[0].pairs());
  // All pairs take turns. Those beyond mrope_section's, the slowest, should follow the place in the text, but llama.cpp
  // would not turn them at all. Following a picture's row or column is exact for text, and near for a picture.
  if (const auto pairs = static_cast<int32_t>(model.ropes[0].pairs()); model.gguf.multimodal_rope)
    file.set(keys.prefix + "rope.dimension_sections", std::vector{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
  if (model.vision && model.vision->deep_layers > 0) keys.count("n_deepstack_layers", model.vision->deep_layers);
  if (model.ropes.size() > 1) keys.number("rope.freq_base_swa", model.ropes[1].theta);
  std::optional<int64_t> original = add_rope_scaling(keys, model);
  if (model.query_gain != 0) {  // llama.cpp takes the gain's period from original_context_length too
    if (original.value_or(model.query_period) != model.query_period) refuse_gguf(model, "RoPE scaling");
    original = model.query_period;
    keys.number("attention.temperature_scale", model.query_gain);
  }
  if (original) keys.count("rope.scaling.original_context_length", *original);
}

}  // namespace finetune
