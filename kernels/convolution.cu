#include "kernels/common/activation.cuh"
#include "kernels/convolution.h"

// A thread keeps the weights of one pack of channels, and takes a run of tokens, whose shared inputs L1 holds.
namespace finetune::kernels {
namespace {

constexpr int kConvolvedTokens = 8;
constexpr int kConvolutionThreads = 128;

template <typename T, int N>
class Taps {
 public:
  __device__ Taps(const Convolution& convolution, int64_t channels) : convolution_(convolution) {
#pragma unroll
    for (int tap = 0; tap < kMostTaps; ++tap) {
      if (tap < convolution.taps) weights_[tap] = load<N>(convolution.weights + (tap * channels) + column());
    }
  }

  __device__ static int column() { return static_cast<int>((blockIdx.y * blockDim.x) + threadIdx.x) * N; }

  template <typename Body>
  __device__ static void for_tokens(int64_t tokens, Body body) {
    const int64_t first = int64_t{blockIdx.x} * kConvolvedTokens;
#pragma unroll 2
    for (int64_t token = first; token < at_most(first + kConvolvedTokens, tokens); ++token) body(token);
  }

  // The value before the activation. A tap that meets no token reads the token itself, so that no load is conditional.
  __device__ Floats<N> sum(const Matrix& x, int64_t token) const {
    Floats<N> sums = convolution_.bias != nullptr ? load<N>(convolution_.bias + column()) : Floats<N>{};
#pragma unroll
    for (int tap = 0; tap < kMostTaps; ++tap) {
      const int64_t input =
          tap < convolution_.taps ? convolution_.inputs[(token * convolution_.taps) + tap] : Convolution::kNoToken;
      const T* row = input < Convolution::kNoToken ? row_of<T>(convolution_.history, Convolution::history_row(input))
                                                   : row_of<T>(x, input < 0 ? token : input);
      const Floats<N> values = load<N>(row + column());
      for (int i = 0; i < N; ++i) sums[i] += input != Convolution::kNoToken ? weights_[tap][i] * values[i] : 0;
    }
    return sums;
  }

  // Adds the gradient that comes from one place in `inputs`.
  __device__ void add_reader(const Matrix& dy, uint32_t place, Floats<N>& sums) const {
    const Floats<N> gradient = load<N>(row_of<T>(dy, place / convolution_.taps) + column());
#pragma unroll
    for (unsigned tap = 0; tap < kMostTaps; ++tap) {
      if (tap != place % convolution_.taps) continue;
      for (int i = 0; i < N; ++i) sums[i] += weights_[tap][i] * gradient[i];
    }
  }

 private:
  const Convolution& convolution_;
  Floats<N> weights_[kMostTaps] = {};
};

// With `Backward`, multiplies `out` by the activation's slope instead.
template <typename T, int N, bool Backward>
__global__ void convolve_kernel(Convolution convolution, Matrix x, Matrix out) {
  if (Taps<T, N>::column() >= x.columns) return;
  const Taps<T, N> taps(convolution, x.columns);
  taps.for_tokens(x.rows, [&](int64_t token) {
    T* target = row_of<T>(out, token) + taps.column();
    const Floats<N> gradient = Backward ? load<N>(target) : Floats<N>{};
    Floats<N> values = taps.sum(x, token);
    for (int i = 0; i < N && convolution.activates; ++i) {
      const Activated activated = activate(Activation::Silu, values[i]);
      values[i] = Backward ? gradient[i] * activated.slope : activated.value;
    }
    store(target, values);
  });
}

// A token usually has one reader for each tap. The end of a shared prefix has more.
template <typename T, int N>
__global__ void convolve_backward_kernel(Convolution convolution, Matrix dy, Matrix dx) {
  if (Taps<T, N>::column() >= dx.columns) return;
  const Taps<T, N> taps(convolution, dx.columns);
  taps.for_tokens(dx.rows, [&](int64_t token) {
    Floats<N> sums = {};
    const auto end = static_cast<int>(convolution.offsets[token + 1]);
#pragma unroll 4
    for (auto reader = static_cast<int>(convolution.offsets[token]); reader < end; ++reader)
      taps.add_reader(dy, static_cast<uint32_t>(convolution.readers[reader]), sums);
    store(row_of<T>(dx, token) + taps.column(), sums);
  });
}

template <auto Kernel, int N>
void launch_on_tokens(const Convolution& convolution, const Matrix& from, const Matrix& to, Stream stream) {
  const int threads = threads_for(to.columns / N, kConvolutionThreads);
  launch<Kernel>({ceil_div(to.rows, kConvolvedTokens), ceil_div(to.columns / N, threads)}, threads, stream, convolution,
                 from, to);
}

}  // namespace

void convolve(const Convolution& convolution, const Matrix& x, const Matrix& out, Stream stream) {
  dispatch(x.dtype, packable({x, out, convolution.history}), [&]<typename T, int N>() {
    launch_on_tokens<convolve_kernel<T, N, false>, N>(convolution, x, out, stream);
  });
}

void convolve_backward(const Convolution& convolution, const Matrix& dy, const Matrix& x, const Matrix& dx,
                       Stream stream) {
  dispatch(x.dtype, packable({dy, x, dx}), [&]<typename T, int N>() {
    if (convolution.activates) launch_on_tokens<convolve_kernel<T, N, true>, N>(convolution, x, dy, stream);
    launch_on_tokens<convolve_backward_kernel<T, N>, N>(convolution, dy, dx, stream);
  });
}

}  // namespace finetune::kernels
