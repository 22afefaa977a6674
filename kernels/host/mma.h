#pragma once

#include <cuda_runtime.h>

#include <array>
#include <stdexcept>
#include <type_traits>

// CUDA's warp matrix functions, with the alignment that its programming guide demands.
// CUDA does not specify how a fragment is spread over a warp. Here the warp's first thread holds the whole fragment.
namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <typename Use, int M, int N, int K, typename T, typename Layout = row_major>
struct fragment {
  static_assert(M == 16 && N == 16 && K == 16);
  std::array<std::array<float, 16>, 16> values;
};

inline bool holds_fragments() { return threadIdx.x % 32 == 0; }

template <typename T>
void check_access(const T* address, unsigned stride) {
  if (reinterpret_cast<uintptr_t>(address) % 32 == 0 && stride * sizeof(T) % 16 == 0) return;
  throw std::logic_error("a tile's address is not a multiple of 32 bytes, or its stride of 16");
}

template <typename Fragment>
void fill_fragment(Fragment& tile, float value) {
  for (int row = 0; holds_fragments() && row < 16; ++row) tile.values[row].fill(value);
}

template <typename Use, typename T, typename Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout>& tile, const T* address, unsigned stride) {
  check_access(address, stride);
  for (unsigned i = 0; holds_fragments() && i < 16; ++i) {
    for (unsigned j = 0; j < 16; ++j) {
      (std::is_same_v<Layout, row_major> ? tile.values[i][j] : tile.values[j][i]) =
          static_cast<float>(address[(i * stride) + j]);
    }
  }
}

template <typename Sums, typename A, typename B>
void mma_sync(Sums& out, const A& a, const B& b, const Sums& addend) {
  for (int i = 0; holds_fragments() && i < 16; ++i) {
    std::array<float, 16> row = addend.values[i];
    for (int k = 0; k < 16; ++k) {
      for (int j = 0; j < 16; ++j) row[j] += a.values[i][k] * b.values[k][j];
    }
    out.values[i] = row;
  }
}

template <typename Sums>
void store_matrix_sync(float* address, const Sums& tile, unsigned stride, layout_t /*layout*/) {
  check_access(address, stride);
  for (unsigned i = 0; holds_fragments() && i < 16; ++i) {
    for (unsigned j = 0; j < 16; ++j) address[(i * stride) + j] = tile.values[i][j];
  }
}

}  // namespace nvcuda::wmma
