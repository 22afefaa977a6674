#include "arch/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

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

  rope.yarn_truncates = truncate;
  if (parameters.positive("beta_fast", 32) == 32 && parameters.positive("beta_slow", 1) == 1) {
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

}  // namespace

Rope::Speeds Rope::speeds(int64_t row_length) const {
  if (row_length <= usual_length) return usual;
  if (dynamic_factor == 0) return beyond;
  const double stretch =
      (dynamic_factor * static_cast<double>(row_length) / static_cast<double>(usual_length)) - (dynamic_factor - 1);
  const auto count = static_cast<double>(pairs());
  return {base_frequencies(theta * std::pow(stretch, count / (count - 1)), pairs())};
}

RopeKeys find_rope_keys(const Fields& config, const std::string& layer_type) {
  const Fields all = config.object("rope_parameters");
  const Fields own = layer_type.empty() ? all : all.object(layer_type);
  return {config.has("rope_scaling") ? config.object("rope_scaling") : own,
          own.positive("rope_theta", config.positive("rope_theta", 1e4))};
}

Rope read_rope(const Fields& config, const RopeKeys& keys, int64_t head_size, int64_t context) {
  const Fields& parameters = keys.parameters;
  const double part = parameters.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1));
  const auto pairs = static_cast<int64_t>(static_cast<double>(head_size) * part) / 2;
  if (pairs < 1 || part > 1) config.fail("partial_rotary_factor", "must rotate at least one pair and at most the head");
  Rope rope{.theta = parameters.positive("rope_theta", keys.theta)};
  rope.usual.frequencies = base_frequencies(rope.theta, pairs);

  const std::string key = "original_max_position_embeddings";
  const double trained = config.positive(key, parameters.positive(key, context));
  const double factor = parameters.positive("factor", static_cast<double>(context) / trained);
  const auto type = parameters.get<std::string>("rope_type", parameters.get<std::string>("type", "default"));
  if (type == "linear") {
    slow_down(rope.usual.frequencies, parameters.positive("factor"), [](double, double) { return 1; });
  } else if (type == "proportional") {  // the pairs span the whole head, and only the first turn
    rope.usual.frequencies = base_frequencies(rope.theta, head_size / 2);
    std::fill(rope.usual.frequencies.begin() + pairs, rope.usual.frequencies.end(), 0);
    slow_down(rope.usual.frequencies, parameters.positive("factor", 1), [](double, double) { return 1; });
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
    throw InputError(
        "{}: RoPE scaling `{}` is not supported. The supported types: linear, dynamic, llama3, yarn, longrope, "
        "proportional.",
        parameters.source(), type);
  }
  return rope;
}

void override_rope_scaling(const ModelParameters& parameters, Json& config) {
  if (parameters.rope_type.empty()) return;
  Json scaling = {{"rope_type", parameters.rope_type}, {"factor", parameters.rope_factor}};
  const Fields file(config, "config.json");
  for (const char* kept : {"rope_theta", "partial_rotary_factor", "llama_4_scaling_beta"}) {
    if (file.object("rope_parameters").has(kept)) scaling[kept] = config["rope_parameters"][kept];
  }
  const Fields own = find_rope_keys(file).parameters;
  for (const char* kept : {"mrope_section", "mrope_interleaved"}) {
    if (own.has(kept)) scaling[kept] = own.json()[kept];
  }
  config["rope_scaling"] = scaling;
}

}  // namespace finetune
