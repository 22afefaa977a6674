#include "kernels/common/pack.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/optimizer.h"

// Both kernels use the same grid, set by the count alone, so every rank sums in one order and takes the same step.
namespace finetune::kernels {
namespace {

constexpr int kOptimizerThreads = 512;

template <typename Body>
__device__ void for_elements(int64_t count, Body body) {
  const int64_t step = static_cast<int64_t>(gridDim.x) * blockDim.x;
#pragma unroll 4
  for (int64_t index = (blockIdx.x * blockDim.x) + threadIdx.x; index < count; index += step) body(index);
}

__global__ void sum_squares_kernel(OptimizerBuffers buffers, float unscale, float* partials) {
  float squares = 0;
  for_elements(buffers.count, [&](int64_t index) {
    const float gradient = buffers.gradients[index] * unscale;
    squares += gradient * gradient;
  });
  squares = block_reduce<Sum>(squares);
  if (threadIdx.x == 0) partials[blockIdx.x] = squares;
}

// Updates the element's moments, and returns the step's direction, to be subtracted from the parameter.
__device__ float advance(const OptimizerBuffers& buffers, const OptimizerStep& step, int64_t index, float gradient) {
  const float before = buffers.first_moments[index];
  const float first = buffers.first_moments[index] = (step.keep * before) + (step.admit * gradient);
  if (step.rule == Rule::Sgd) return step.nesterov ? gradient + (step.keep * first) : first;
  if (step.rule == Rule::Lion) {
    const float mixed = (step.mix * before) + ((1 - step.mix) * gradient);
    return mixed == 0 ? 0 : copysignf(1, mixed);
  }
  const float second = (step.beta2 * buffers.second_moments[index]) + ((1 - step.beta2) * gradient * gradient);
  buffers.second_moments[index] = second;
  return first / ((sqrtf(second) / step.second_correction) + step.eps);
}

__global__ void step_kernel(OptimizerBuffers buffers, OptimizerStep step, const float* partials, float* norm_out) {
  static_assert(kNormPartials <= kOptimizerThreads);
  const float norm = sqrtf(block_reduce<Sum>(threadIdx.x < gridDim.x ? partials[threadIdx.x] : 0));
  if (blockIdx.x == 0 && threadIdx.x == 0) *norm_out = norm;
  const float factor = step.unscale * fminf(step.max_norm / (norm + 1e-6F), 1);

  for_elements(buffers.count, [&](int64_t index) {
    const float clipped = fminf(fmaxf(buffers.gradients[index] * factor, -step.max_value), step.max_value);
    buffers.gradients[index] = 0;
    if (!isfinite(norm)) return;
    const float parameter = buffers.previous[index] = buffers.parameters[index];
    const float boost = index < step.first_boosted ? 1 : step.boost;
    const float direction = advance(buffers, step, index, clipped + (step.l2 * parameter));
    buffers.parameters[index] = (parameter * (1 - (boost * step.fade))) - (boost * step.step_size * direction);
  });
}

}  // namespace

void optimize(const OptimizerBuffers& buffers, const OptimizerStep& step, float* partials, float* norm, Stream stream) {
  const Grid grid{std::min<int64_t>(ceil_div(ceil_div(buffers.count, 4), kOptimizerThreads), kNormPartials)};
  launch<sum_squares_kernel>(grid, kOptimizerThreads, stream, buffers, step.unscale, partials);
  launch<step_kernel>(grid, kOptimizerThreads, stream, buffers, step, partials, norm);
}

}  // namespace finetune::kernels
