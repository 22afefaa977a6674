#pragma once

#include "simd/isa/vectors.h"

namespace finetune::simd::ISA {

// Updates the moments, and gives the direction in which the loss rises.
inline Floats advance(const kernels::OptimizerStep& step, Floats gradient, float* first, float* second, int64_t n) {
  const Floats before = load(first, n);
  const Floats mean = (step.keep * before) + (step.admit * gradient);
  store(mean, first, n);
  if (step.rule == kernels::Rule::Sgd) return step.nesterov ? gradient + (step.keep * mean) : mean;
  if (step.rule == kernels::Rule::Lion) {
    const Floats mixed = (step.mix * before) + ((1 - step.mix) * gradient);
    return mixed > 0 ? splat(1) : mixed < 0 ? splat(-1) : Floats{};
  }
  Floats spread = (step.beta2 * load(second, n)) + ((1 - step.beta2) * gradient * gradient);
  store(spread, second, n);
  for (int i = 0; i < kLanes; ++i) spread[i] = std::sqrt(spread[i]);
  return mean / ((spread / step.second_correction) + step.eps);
}

// Ranks must get the same bits even if their processors differ. So nothing here is fused, and the norm's sum has 16
// lanes, whatever a vector has.
inline void optimize(const kernels::OptimizerBuffers& buffers, const kernels::OptimizerStep& step, float* norm) {
  const int64_t parts = count_pieces(buffers.count, kElementsPerTask);
  float* partials = workspace(Workspace::Shared, 16 * parts);
  parallel(parts, [&](int64_t part) {
    const Range own = piece(part, kElementsPerTask, buffers.count);
    Floats squares[16 / kLanes] = {};
    for_vectors(own.count, [&](int64_t i, int64_t n) {
      const Floats gradient = step.unscale * load(buffers.gradients + own.first + i, n);
      squares[i % 16 / kLanes] += gradient * gradient;
    });
    std::memcpy(partials + (16 * part), squares, sizeof(squares));
  });
  double total = 0;
  for (int64_t i = 0; i < 16 * parts; ++i) total += partials[i];
  *norm = static_cast<float>(std::sqrt(total));

  const bool steps = std::isfinite(*norm);
  const float factor = step.unscale * std::min(step.max_norm / (*norm + 1e-6F), 1.0F);
  parallel(parts, [&](int64_t part) {
    const Range own = piece(part, kElementsPerTask, buffers.count);
    for_vectors(own.count, [&](int64_t offset, int64_t n) {
      const int64_t i = own.first + offset;
      const Floats scaled = factor * load(buffers.gradients + i, n);
      store(Floats{}, buffers.gradients + i, n);
      if (!steps) return;
      const Floats clipped = -larger(-larger(scaled, splat(-step.max_value)), splat(-step.max_value));
      const Floats parameter = load(buffers.parameters + i, n);
      const auto unboosted = static_cast<int>(std::clamp<int64_t>(step.first_boosted - i, 0, kLanes));
      const Floats boost = lane_numbers() < unboosted ? splat(1) : splat(step.boost);
      const Floats direction =
          advance(step, clipped + (step.l2 * parameter), buffers.first_moments + i, buffers.second_moments + i, n);
      store(parameter, buffers.previous + i, n);
      store((parameter * (1 - (boost * step.fade))) - (boost * step.step_size * direction), buffers.parameters + i, n);
    });
  });
}

}  // namespace finetune::simd::ISA
