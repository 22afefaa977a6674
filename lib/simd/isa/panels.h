#pragma once

#include "simd/isa/vectors.h"

// A panel is a few columns of a matmul's right factor, in the order that the microkernel reads: term after term.
namespace finetune::simd::ISA {

constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;  // the sums fill three quarters of the registers
constexpr int64_t kPanelColumns = kTileVectors * kLanes;

// An odd number of cache lines of bfloat16, so that a column uses all the cache's sets.
inline int64_t stride_for(int64_t columns) { return padded(columns, 64) + 32; }

inline Matrix stored_block(const Factor& factor, Range rows, Range columns) {
  return factor.transposed ? block_of(factor.stored, columns, rows) : block_of(factor.stored, rows, columns);
}

// Fetches a block into the L2 cache in `parts`, so that the wait for memory is spread over other work.
class Prefetcher {
 public:
  Prefetcher(const Matrix& block, int64_t parts)
      : row_(static_cast<const char*>(block.data)),
        row_bytes_(block.stride * size_of(block.dtype)),
        lines_in_row_(count_pieces(block.columns * size_of(block.dtype), kCacheLine)),
        left_(block.data != nullptr ? block.rows * lines_in_row_ : 0),
        at_once_(count_pieces(left_, parts)) {}

  [[gnu::always_inline]] void fetch_part() {
    for (const int64_t end = std::max<int64_t>(left_ - at_once_, 0); left_ > end; --left_) {
      __builtin_prefetch(row_ + (line_ * kCacheLine), 0, 2);
      if (++line_ < lines_in_row_) continue;
      line_ = 0;
      row_ += row_bytes_;
    }
  }

 private:
  const char* row_;
  int64_t row_bytes_;
  int64_t lines_in_row_;
  int64_t left_;
  int64_t at_once_;
  int64_t line_ = 0;
};

// Fills a panel with the transpose of `rows` rows. read(row, i) gives the vector of 32-bit values from i on.
template <typename Read>
[[gnu::always_inline]] inline void transpose_into(float* panel, int64_t rows, int64_t padded_rows, int64_t columns,
                                                  Read read) {
  for (int64_t first = 0; first < padded_rows; first += kLanes) {
    for (int64_t i = 0; i < columns; i += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row) square[row] = first + row < rows ? read(first + row, i) : Floats{};
      transpose(square);
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row) store(square[row], panel + ((i + row) * kPanelColumns) + first);
    }
  }
}

}  // namespace finetune::simd::ISA
