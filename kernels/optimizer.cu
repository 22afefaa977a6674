#include "kernels/common/pack.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/optimizer.h"

// The grids are set by the count alone, so every rank sums in one order and takes the same step.
namespace finetune::kernels {
namespace {

constexpr int kOptimizerThreads = 512;
constexpr int kInFlight = 4;
constexpr int64_t kOfBlock = int64_t{kInFlight} * kOptimizerThreads;
constexpr int64_t kMostStepBlocks = 4096;  // many waves, so that a partly filled last wave costs little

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

struct Element {
  float gradient;
  float parameter;
  float first_moment;
  float second_moment;
};

// Updates the element's moments, and returns the step's direction, to be subtracted from the parameter.
__device__ float advance(const OptimizerStep& step, float gradient, Element& element) {
  const float before = element.first_moment;
  const float first = element.first_moment = (step.keep * before) + (step.admit * gradient);
  if (step.rule == Rule::Sgd) return step.nesterov ? gradient + (step.keep * first) : first;
  if (step.rule == Rule::Lion) {
    const float mixed = (step.mix * before) + ((1 - step.mix) * gradient);
    return mixed == 0 ? 0 : copysignf(1, mixed);
  }
  element.second_moment = (step.beta2 * element.second_moment) + ((1 - step.beta2) * gradient * gradient);
  return first / ((sqrtf(element.second_moment) / step.second_correction) + step.eps);
}

// A thread loads several elements before it stores any: the buffers may alias, so the compiler keeps that order.
__global__ void step_kernel(OptimizerBuffers buffers, OptimizerStep step, const float* partials, int64_t count,
                            float* norm_out) {
  static_assert(kNormPartials <= kOptimizerThreads);
  const float norm = sqrtf(block_reduce<Sum>(threadIdx.x < count ? partials[threadIdx.x] : 0));
  if (blockIdx.x == 0 && threadIdx.x == 0) *norm_out = norm;
  const float factor = step.unscale * fminf(step.max_norm / (norm + 1e-6F), 1);

  for (int64_t first = (blockIdx.x * kOfBlock) + threadIdx.x; first < buffers.count; first += gridDim.x * kOfBlock) {
    Element elements[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t index = at_most(first + (int64_t{i} * kOptimizerThreads), buffers.count - 1);
      elements[i] = {buffers.gradients[index], buffers.parameters[index], buffers.first_moments[index],
                     buffers.second_moments[index]};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t index = first + (int64_t{i} * kOptimizerThreads);
      if (index >= buffers.count) break;
      buffers.gradients[index] = 0;
      if (!isfinite(norm)) continue;
      Element& element = elements[i];
      const float clipped = fminf(fmaxf(element.gradient * factor, -step.max_value), step.max_value);
      const float boost = index < step.first_boosted ? 1 : step.boost;
      const float direction = advance(step, clipped + (step.l2 * element.parameter), element);
      buffers.previous[index] = element.parameter;
      buffers.parameters[index] =
          (element.parameter * (1 - (boost * step.fade))) - (boost * step.step_size * direction);
      buffers.first_moments[index] = element.first_moment;
      buffers.second_moments[index] = element.second_moment;
    }
  }
}

}  // namespace

void optimize(const OptimizerBuffers& buffers, const OptimizerStep& step, float* partials, float* norm, Stream stream) {
  const int64_t blocks = ceil_div(buffers.count, kOfBlock);
  const int64_t sums = std::min<int64_t>(blocks, kNormPartials);
  launch<sum_squares_kernel>({sums}, kOptimizerThreads, stream, buffers, step.unscale, partials);
  launch<step_kernel>({std::min(blocks, kMostStepBlocks)}, kOptimizerThreads, stream, buffers, step, partials, sums,
                      norm);
}

}  // namespace finetune::kernels
