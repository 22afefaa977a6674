#pragma once

#include <ATen/core/Tensor.h>

#include "config/config.h"

// From logits to tokens. Each row has its own settings and random numbers, so no row depends on another.
namespace finetune {

constexpr int64_t kMostAlternatives = 20;

// As in Transformers: the repetition penalty, then the temperature, top-k and top-p.
struct Sampling {
  double temperature = 0;  // 0 takes the likeliest token
  int64_t top_k = 0;
  double top_p = 1;
  double repetition_penalty = 1;
  bool log_probabilities = false;  // of the chosen token and of the likeliest alternatives

  static Sampling of(const GenerationConfig& settings);
};

// The parts of sampling that any of a batch's rows needs. Each combination gets its own CUDA graph.
struct SamplingSteps {
  bool masks = false;  // some row has a grammar
  bool penalises = false;
  bool samples = false;
  int64_t candidates = 0;  // how many of the likeliest tokens are sorted, for top-k and top-p
  bool log_probabilities = false;

  void add(const Sampling& row, int64_t vocabulary);
  auto operator<=>(const SamplingSteps&) const = default;
};

// A row's settings and random numbers, for the device.
int64_t count_sampling_numbers(int64_t vocabulary);
void write_sampling_numbers(const Sampling& row, uint64_t seed, int64_t vocabulary, float* numbers);

inline int64_t count_mask_words(int64_t vocabulary) { return (vocabulary + 31) / 32; }

struct SamplingBuffers {
  at::Tensor numbers;  // float32 [rows, count_sampling_numbers]
  at::Tensor seen;     // int64 [rows, any]: each row's tokens so far, with any repeats. Only for a repetition penalty
  at::Tensor masks;    // int32 [rows, count_mask_words], as from Matcher::write_mask. Only if SamplingSteps::masks
  // The outputs are [rows, 1 + kMostAlternatives]: the chosen token, or -1 if the logits are not finite, and then the
  // alternatives. Without SamplingSteps::log_probabilities, only the first column of `ids` is filled.
  at::Tensor ids;
  at::Tensor log_probabilities;  // float32, before the mask, the penalty and the temperature
};

// `logits` is float32, and is overwritten. The host does not wait.
void choose_tokens(const at::Tensor& logits, const SamplingSteps& steps, const SamplingBuffers& buffers);

}  // namespace finetune
