#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "config/config.h"

// From logits to tokens. Each row has its own settings and its own random numbers, so it does not depend on the others.
namespace finetune {

constexpr int64_t kMostAlternatives = 20;

// As in Transformers: the repetition penalty, then the temperature, top-k and top-p.
struct Sampling {
  double temperature = 0;  // 0 takes the likeliest token
  int64_t top_k = 0;
  double top_p = 1;
  double repetition_penalty = 1;
  bool log_probabilities = false;  // asks for those of the token and of its likeliest alternatives

  static Sampling of(const GenerationConfig& settings);
};

// The steps that some rows need between them. A CUDA graph is recorded for each such.
struct SamplingSteps {
  bool penalises = false;
  bool samples = false;
  int64_t candidates = 0;  // the likeliest tokens that are sorted, for top-k and top-p
  bool log_probabilities = false;

  void add(const Sampling& row, int64_t vocabulary);
  auto operator<=>(const SamplingSteps&) const = default;
};

// A row's settings and random numbers, for the device.
int64_t count_sampling_numbers(int64_t vocabulary);
void write_sampling_numbers(const Sampling& row, uint64_t seed, int64_t vocabulary, float* numbers);

struct SamplingInput {
  at::Tensor numbers;  // float32 [rows, count_sampling_numbers]
  at::Tensor seen;     // int64 [rows, any]: each row's tokens so far, with any repeats. Only for a repetition penalty
};

// Both are [rows, 1 + kMostAlternatives]: the token, or -1 where the logits are not finite, and then its alternatives.
// But for that first column of `ids`, they are filled only if asked for.
struct SamplingOutput {
  at::Tensor ids;
  at::Tensor log_probabilities;  // float32, before the penalty and the temperature
};

// `logits` is float32, and is overwritten. The host does not wait.
void choose_tokens(const at::Tensor& logits, const SamplingSteps& steps, const SamplingInput& input,
                   const SamplingOutput& output);

}  // namespace finetune
