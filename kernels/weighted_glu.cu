#include "kernels/common/activation.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/routing.h"

namespace finetune::kernels {
namespace {

// The GLU's result is gate.value * up.value.
struct GluFactors {
  Activated gate;
  Activated up;
};

// As in PyTorch, a value at a limit still has a gradient, and NaN stays NaN.
__device__ GluFactors glu_factors(ExpertGlu glu, float gate, float up) {
  if (!glu.clamped) return {activate(glu.activation, gate), {up, 1}};
  constexpr float kLimit = ExpertGlu::kLimit;
  const Activated silu = activate(Activation::Silu, ExpertGlu::kSharpness * (gate > kLimit ? kLimit : gate));
  const bool beyond = fabsf(up) > kLimit;
  return {{silu.value / ExpertGlu::kSharpness, gate > kLimit ? 0 : silu.slope},
          {(beyond ? copysignf(kLimit, up) : up) + 1, beyond ? 0.0F : 1.0F}};
}

template <typename T, int N>
__global__ void weighted_glu_kernel(ExpertGlu glu, Matrix gate_up, const float* weights, Matrix out) {
  const T* source = row_of<T>(gate_up, blockIdx.x);
  const float weight = weights[blockIdx.x];
  for_packs<N>(out.columns, [&](int column) {
    const Floats<N> gates = load<N>(source + column);
    Floats<N> values = load<N>(source + out.columns + column);
    for (int i = 0; i < N; ++i) {
      const auto [gate, up] = glu_factors(glu, gates[i], values[i]);
      values[i] = weight * gate.value * up.value;
    }
    store(row_of<T>(out, blockIdx.x) + column, values);
  });
}

template <typename T, int N>
__global__ void weighted_glu_backward_kernel(ExpertGlu glu, Matrix gate_up, const float* weights, Matrix values,
                                             Matrix d_gate_up, float* d_weights) {
  const T* source = row_of<T>(gate_up, blockIdx.x);
  T* target = row_of<T>(d_gate_up, blockIdx.x);
  const float weight = weights[blockIdx.x];
  float d_weight = 0;
  for_packs<N>(values.columns, [&](int column) {
    Floats<N> gradient = load<N>(row_of<T>(values, blockIdx.x) + column);
    Floats<N> gates = load<N>(source + column);
    Floats<N> ups = load<N>(source + values.columns + column);
    for (int i = 0; i < N; ++i) {
      const auto [gate, up] = glu_factors(glu, gates[i], ups[i]);
      d_weight += gradient[i] * gate.value * up.value;
      gates[i] = weight * gradient[i] * gate.slope * up.value;
      ups[i] = weight * gradient[i] * gate.value * up.slope;
      gradient[i] = weight * gate.value * up.value;
    }
    store(target + column, gates);
    store(target + values.columns + column, ups);
    store(row_of<T>(values, blockIdx.x) + column, gradient);
  });
  d_weight = block_reduce<Sum>(d_weight);
  if (threadIdx.x == 0) d_weights[blockIdx.x] = d_weight;
}

}  // namespace

void weighted_glu(ExpertGlu glu, const Matrix& gate_up, const float* weights, const Matrix& out, Stream stream) {
  dispatch(out.dtype, packable({gate_up, out}), [&]<typename T, int N>() {
    launch<weighted_glu_kernel<T, N>>({out.rows}, threads_for(out.columns / N), stream, glu, gate_up, weights, out);
  });
}

void weighted_glu_backward(ExpertGlu glu, const Matrix& gate_up, const float* weights, const Matrix& values,
                           const Matrix& d_gate_up, float* d_weights, Stream stream) {
  dispatch(values.dtype, packable({gate_up, values, d_gate_up}), [&]<typename T, int N>() {
    launch<weighted_glu_backward_kernel<T, N>>({values.rows}, threads_for(values.columns / N), stream, glu, gate_up,
                                               weights, values, d_gate_up, d_weights);
  });
}

}  // namespace finetune::kernels
