#include "kernels/common/launch.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/lora.h"

namespace finetune::kernels {
namespace {

constexpr int kLoraThreads = 128;
constexpr int kTokensPerThread = 8;  // each pack of `a` is read once for this many

// One thread an element: of `a` where blockIdx.y is 0, and of `b` where it is 1.
template <typename T>
__global__ void place_lora_kernel(LoraModules lora, Matrix a, Matrix b) {
  const bool in_a = blockIdx.y == 0;
  const Matrix target = in_a ? a : b;
  const unsigned index = (blockIdx.x * blockDim.x) + threadIdx.x;
  const int64_t row = index / static_cast<unsigned>(target.columns);
  const int64_t column = index % static_cast<unsigned>(target.columns);
  if (row >= target.rows) return;

  float value = 0;
#pragma unroll
  for (int i = 0; i < LoraModules::kMost; ++i) {
    const LoraModule& module = lora.modules[i];
    const int64_t rank = (in_a ? row : column) - module.first_rank;
    if (i >= lora.count || rank < 0 || rank >= module.rank) continue;
    const int64_t out = row - module.first_out;
    if (in_a) {
      value = module.a[(rank * a.columns) + column];
    } else if (out >= 0 && out < module.out) {
      value = module.scale * module.b[(out * module.rank) + rank];
    }
  }
  row_of<T>(target, row)[column] = static_cast<T>(value);
}

template <typename T, int N>
__global__ void dropout_kernel(Matrix x, DropoutMask mask, Matrix out) {
  const uint64_t key = mask.row_key(blockIdx.x);
  for_packs<N>(x.columns, [&](int column) {
    Floats<N> values = load<N>(row_of<T>(x, blockIdx.x) + column);
    for (int i = 0; i < N; ++i) values[i] *= mask.factor(key, column + i);
    store(row_of<T>(out, blockIdx.x) + column, values);
  });
}

template <typename T, int N>
__global__ void add_dropped_product_kernel(Matrix du, Matrix a, DropoutMask mask, Matrix dx) {
  const int64_t first_token = static_cast<int64_t>(blockIdx.x) * kTokensPerThread;
  const unsigned column = ((blockIdx.y * blockDim.x) + threadIdx.x) * N;
  if (column >= dx.columns) return;

  Floats<N> products[kTokensPerThread] = {};
  for (int64_t rank = 0; rank < a.rows; ++rank) {
    const Floats<N> weights = load<N>(row_of<T>(a, rank) + column);
#pragma unroll
    for (int t = 0; t < kTokensPerThread; ++t) {
      const float factor = first_token + t < du.rows ? static_cast<float>(row_of<T>(du, first_token + t)[rank]) : 0;
      for (int i = 0; i < N; ++i) products[t][i] += factor * weights[i];
    }
  }
#pragma unroll
  for (int t = 0; t < kTokensPerThread; ++t) {
    if (first_token + t >= dx.rows) break;
    const uint64_t key = mask.row_key(first_token + t);
    T* address = row_of<T>(dx, first_token + t) + column;
    Floats<N> values = load<N>(address);
    for (int i = 0; i < N; ++i) values[i] += products[t][i] * mask.factor(key, column + i);
    store(address, values);
  }
}

}  // namespace

void place_lora(const LoraModules& lora, const Matrix& a, const Matrix& b, Stream stream) {
  const int64_t elements = std::max(a.rows * a.columns, b.rows * b.columns);
  dispatch(a.dtype, [&]<typename T>() {
    launch(place_lora_kernel<T>, {ceil_div(elements, kLoraThreads), 2}, kLoraThreads, stream, lora, a, b);
  });
}

void dropout(const Matrix& x, const DropoutMask& mask, const Matrix& out, Stream stream) {
  dispatch(x.dtype, packable({x, out}), [&]<typename T, int N>() {
    launch(dropout_kernel<T, N>, {x.rows}, threads_for(x.columns / N), stream, x, mask, out);
  });
}

void add_dropped_product(const Matrix& du, const Matrix& a, const DropoutMask& mask, const Matrix& dx, Stream stream) {
  dispatch(dx.dtype, packable({a, dx}), [&]<typename T, int N>() {
    const int threads = threads_for(dx.columns / N, kLoraThreads);
    launch(add_dropped_product_kernel<T, N>, {ceil_div(dx.rows, kTokensPerThread), ceil_div(dx.columns / N, threads)},
           threads, stream, du, a, mask, dx);
  });
}

}  // namespace finetune::kernels
