#include "kernels/common/activation.cuh"
#include "kernels/gate.h"

// One block per row.
namespace finetune::kernels {
namespace {

__device__ Activated open_gate(Gate function, float x) {
  if (function == Gate::Identity) return {x, 1};
  if (function != Gate::Sigmoid) return activate(function == Gate::Silu ? Activation::Silu : Activation::GeluTanh, x);
  const float sigmoid = sigmoid_of(x);
  return {sigmoid, sigmoid * (1 - sigmoid)};
}

template <typename T, int N>
__global__ void gate_kernel(Gate function, Matrix x, Matrix gates, Matrix out) {
  for_packs<N>(x.columns, [&](int column) {
    Floats<N> values = load<N>(row_of<T>(x, blockIdx.x) + column);
    const Floats<N> gate = load<N>(row_of<T>(gates, blockIdx.x) + column);
    for (int i = 0; i < N; ++i) values[i] *= open_gate(function, gate[i]).value;
    store(row_of<T>(out, blockIdx.x) + column, values);
  });
}

template <typename T, int N>
__global__ void gate_backward_kernel(Gate function, Matrix dy, Matrix x, Matrix gates, Matrix dx, Matrix d_gates) {
  for_packs<N>(x.columns, [&](int column) {
    Floats<N> gradient = load<N>(row_of<T>(dy, blockIdx.x) + column);
    const Floats<N> values = load<N>(row_of<T>(x, blockIdx.x) + column);
    Floats<N> gate = load<N>(row_of<T>(gates, blockIdx.x) + column);
    for (int i = 0; i < N; ++i) {
      const Activated opened = open_gate(function, gate[i]);
      gate[i] = gradient[i] * values[i] * opened.slope;
      gradient[i] *= opened.value;
    }
    if (dx.data != nullptr) store(row_of<T>(dx, blockIdx.x) + column, gradient);
    store(row_of<T>(d_gates, blockIdx.x) + column, gate);
  });
}

}  // namespace

void gate(Gate function, const Matrix& x, const Matrix& gates, const Matrix& out, Stream stream) {
  dispatch(x.dtype, packable({x, gates, out}), [&]<typename T, int N>() {
    launch<gate_kernel<T, N>>({x.rows}, threads_for(x.columns / N), stream, function, x, gates, out);
  });
}

void gate_backward(Gate function, const Matrix& dy, const Matrix& x, const Matrix& gates, const Matrix& dx,
                   const Matrix& d_gates, Stream stream) {
  dispatch(x.dtype, packable({dy, x, gates, dx, d_gates}), [&]<typename T, int N>() {
    launch<gate_backward_kernel<T, N>>({x.rows}, threads_for(x.columns / N), stream, function, dy, x, gates, dx,
                                       d_gates);
  });
}

}  // namespace finetune::kernels
