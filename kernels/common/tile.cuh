#pragma once

#include <mma.h>

#include <cstring>
#include <type_traits>

#include "kernels/common/pack_bits.cuh"

// Small matmuls inside a kernel: parts of matrices are staged in shared memory, and warps multiply 16 x 16 tiles.
namespace finetune::kernels {

constexpr int kTile = 16;

template <typename T>
__device__ bool is_whole_pack(const T* address, int64_t count) {
  return count >= kPack && reinterpret_cast<uintptr_t>(address) % sizeof(PackBits<T>) == 0;
}

// The first `count` values as a pack, and then zeros.
template <typename T, typename Count>
__device__ PackBits<T> pack_elements(const T* address, Count count) {
  Pack<T, kPack> pack = {};
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (i < count) pack[i] = address[i];
  }
  PackBits<T> bits;
  memcpy(bits.words, &pack, sizeof(pack));
  return bits;
}

// These two functions handle edges and odd shapes. Inlining them would double the usual path's registers.
template <typename T>
__device__ __attribute__((noinline)) PackBits<T> read_elements(const T* address, int64_t count) {
  return pack_elements(address, count);
}

template <typename T>
__device__ __attribute__((noinline)) void write_elements(T* address, int64_t count, Floats<kPack> values) {
  for (int i = 0; i < kPack; ++i) {
    if (i < count) address[i] = static_cast<T>(values[i]);
  }
}

// The pack that starts at (row, column), with zeros beyond the matrix's edges. The address need not be aligned.
template <typename T>
__device__ PackBits<T> read_pack(const Matrix& matrix, int64_t row, int64_t column) {
  if (row >= matrix.rows || column >= matrix.columns) return {};
  const T* address = row_of<T>(matrix, row) + column;
  if (is_whole_pack(address, matrix.columns - column)) return PackBits<T>::at(address);
  return read_elements(address, matrix.columns - column);
}

template <typename T>
__device__ void write_pack(const Matrix& matrix, int64_t row, int64_t column, const Floats<kPack>& values) {
  if (row >= matrix.rows || column >= matrix.columns) return;
  T* address = row_of<T>(matrix, row) + column;
  if (is_whole_pack(address, matrix.columns - column)) return store(address, values);
  write_elements(address, matrix.columns - column, values);
}

// Part of a matrix in shared memory. Rows are padded by a pack, so that a tile's column lies in many banks.
template <typename T, int Rows, int Columns>
struct alignas(32) Staged {
  static constexpr int kStride = Columns + kPack;

  T values[Rows * kStride];

  __device__ T* at(int row, int column) { return &values[(row * kStride) + column]; }

  // One thread's packs of the part, when `Threads` threads copy the part. Reading only starts the loads.
  template <int Threads>
  class Share {
   public:
    // The part starts at (row, column).
    __device__ void read(const Matrix& matrix, int64_t row, int64_t column) {
      for_own(
          [&](PackBits<T>& pack, int down, int across) { pack = read_pack<T>(matrix, row + down, column + across); });
    }

    // First calls change(pack, its row, its column), with the pack's place in the part.
    template <typename Change>
    __device__ void write(Staged& part, Change change) {
      for_own([&](PackBits<T>& pack, int down, int across) {
        change(pack, down, across);
        *reinterpret_cast<PackBits<T>*>(part.at(down, across)) = pack;
      });
    }
    __device__ void write(Staged& part) {
      write(part, [](PackBits<T>& /*pack*/, int /*row*/, int /*column*/) {});
    }

   private:
    static constexpr int kAcross = Columns / kPack;
    static constexpr int kRounds = static_cast<int>(ceil_div(Rows * kAcross, Threads));

    template <typename Body>
    __device__ void for_own(Body body) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int index = (round * Threads) + static_cast<int>(threadIdx.x % Threads);
        if (index < Rows * kAcross) body(packs_[round], index / kAcross, index % kAcross * kPack);
      }
    }

    PackBits<T> packs_[kRounds];
  };

  template <int Threads>
  __device__ void fill(const Matrix& matrix, int64_t row, int64_t column) {
    Share<Threads> share;
    share.read(matrix, row, column);
    share.write(*this);
  }
};

// Tensor cores take float16 from sm_70 on and bfloat16 from sm_80. They are not used for float32, which they round.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
template <typename T>
constexpr bool kOnTensorCores = std::is_same_v<T, __half>;
#else
template <typename T>
constexpr bool kOnTensorCores = !std::is_same_v<T, float>;
#endif

// A 16 x 16 tile of float32 sums, spread over a warp, all of whose threads make the same calls.
// Addresses are multiples of 32 bytes, and strides of 16.
template <typename T, bool = kOnTensorCores<T>>
class Tile {
 public:
  __device__ Tile() { nvcuda::wmma::fill_fragment(sums_, 0.0F); }

  // Adds op(a) op(b), for row-major tiles in shared memory.
  template <bool TransposeA, bool TransposeB>
  __device__ void add_product(const T* a, int a_stride, const T* b, int b_stride) {
    namespace wmma = nvcuda::wmma;
    wmma::fragment<wmma::matrix_a, kTile, kTile, kTile, T, Layout<TransposeA>> left;
    wmma::fragment<wmma::matrix_b, kTile, kTile, kTile, T, Layout<TransposeB>> right;
    wmma::load_matrix_sync(left, a, a_stride);
    wmma::load_matrix_sync(right, b, b_stride);
    wmma::mma_sync(sums_, left, right, sums_);
  }

  __device__ void store(float* out, int stride) const {
    nvcuda::wmma::store_matrix_sync(out, sums_, stride, nvcuda::wmma::mem_row_major);
  }

 private:
  template <bool Transposed>
  using Layout = std::conditional_t<Transposed, nvcuda::wmma::col_major, nvcuda::wmma::row_major>;

  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, kTile, kTile, kTile, float> sums_;
};

// The same tile without tensor cores. Each thread has half a row.
template <typename T>
class Tile<T, false> {
 public:
  template <bool TransposeA, bool TransposeB>
  __device__ void add_product(const T* a, int a_stride, const T* b, int b_stride) {
#pragma unroll 1
    for (int k = 0; k < kTile; ++k) {
      const auto left = static_cast<float>(TransposeA ? a[(k * a_stride) + row()] : a[(row() * a_stride) + k]);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const int j = first_column() + i;
        sums_[i] += left * static_cast<float>(TransposeB ? b[(j * b_stride) + k] : b[(k * b_stride) + j]);
      }
    }
  }

  __device__ void store(float* out, int stride) const {
    for (int i = 0; i < kPack; ++i) out[(row() * stride) + first_column() + i] = sums_[i];
  }

 private:
  __device__ static int row() { return static_cast<int>(threadIdx.x % kWarp / 2); }
  __device__ static int first_column() { return static_cast<int>(threadIdx.x % 2 * kPack); }

  Floats<kPack> sums_ = {};
};

}  // namespace finetune::kernels
