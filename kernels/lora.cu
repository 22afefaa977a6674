#include "kernels/common/launch.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/lora.h"

namespace finetune::kernels {
namespace {

constexpr int kLoraThreads = 128;
constexpr int kDownThreads = 1024;  // enough to load a whole row in one or two rounds
constexpr int kDownTokens = 4;

// One thread per element: of `a` where blockIdx.y is 0, and of `b` where blockIdx.y is 1.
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
    const int64_t lora_rank = (in_a ? row : column) - module.first_lora_rank;
    if (i >= lora.count || lora_rank < 0 || lora_rank >= module.lora_rank) continue;
    const int64_t out = row - module.first_out;
    if (in_a) {
      value = module.a[(lora_rank * a.columns) + column];
    } else if (out >= 0 && out < module.out) {
      value = module.scale * module.b[(out * module.lora_rank) + lora_rank];
    }
  }
  row_of<T>(target, row)[column] = static_cast<T>(value);
}

// A block has one rank and a few tokens. Tokens past the end repeat the last, and are not stored.
template <typename T, int N>
__global__ void __launch_bounds__(kDownThreads) lora_down_kernel(Matrix x, Matrix a, Matrix u) {
  const int64_t first_token = int64_t{blockIdx.x} * kDownTokens;
  float sums[kDownTokens] = {};
  for_packs<N>(x.columns, [&](int column) {
    const Floats<N> weights = load<N>(row_of<float>(a, blockIdx.y) + column);
#pragma unroll
    for (int token = 0; token < kDownTokens; ++token) {
      const Floats<N> input = load<N>(row_of<T>(x, at_most(first_token + token, x.rows - 1)) + column);
      for (int i = 0; i < N; ++i) sums[token] += weights[i] * input[i];
    }
  });
#pragma unroll
  for (int token = 0; token < kDownTokens; ++token) {
    if (first_token + token >= u.rows) break;
    const float sum = block_reduce<Sum>(sums[token]);
    if (threadIdx.x == 0) row_of<T>(u, first_token + token)[blockIdx.y] = static_cast<T>(sum);
  }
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

}  // namespace

void place_lora(const LoraModules& lora, const Matrix& a, const Matrix& b, Stream stream) {
  const int64_t elements = std::max(a.rows * a.columns, b.rows * b.columns);
  dispatch(a.dtype, [&]<typename T>() {
    launch<place_lora_kernel<T>>({ceil_div(elements, kLoraThreads), 2}, kLoraThreads, stream, lora, a, b);
  });
}

void lora_down(const Matrix& x, const Matrix& a, const Matrix& u, Stream stream) {
  dispatch(x.dtype, packable({x, a}), [&]<typename T, int N>() {
    launch<lora_down_kernel<T, N>>({ceil_div(x.rows, kDownTokens), a.rows}, threads_for(x.columns / N, kDownThreads),
                                   stream, x, a, u);
  });
}

void dropout(const Matrix& x, const DropoutMask& mask, const Matrix& out, Stream stream) {
  dispatch(x.dtype, packable({x, out}), [&]<typename T, int N>() {
    launch<dropout_kernel<T, N>>({x.rows}, threads_for(x.columns / N), stream, x, mask, out);
  });
}

}  // namespace finetune::kernels
