#pragma once

#include "simd/isa/vectors.h"

// A panel is a few columns of a matmul's right factor, in the order that the microkernel reads: term after term. In
// bfloat16, each 32 bits are two consecutive terms of one column.
namespace finetune::simd::ISA {

constexpr int64_t kCacheLine = 64;

constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;  // the sums fill three quarters of the registers
constexpr int64_t kPanelColumns = kTileVectors * kLanes;

// AMX takes 16 rows by 32 terms at once, and keeps four such sums. Padding to these also keeps oneDNN's shapes few.
constexpr int64_t kBfloat16Tile = 32;
constexpr int64_t kBfloat16Depth = 640;
constexpr int64_t kBfloat16Rows = 96;      // in one call. Without AMX, the microkernel takes six rows at a time
constexpr int64_t kMostPanelDepth = 8320;  // for multiply_by_panels, which copies whole rows

// An odd number of cache lines of bfloat16, so that a column uses all the cache's sets.
inline int64_t stride_for(int64_t columns) { return padded(columns, 64) + 32; }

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

// Fills `depth` terms and `width` columns of a bfloat16 panel from the stored block `b`, and pads them with zeros.
inline void pack_pairs(const Matrix& b, bool transposed, int64_t depth, int64_t width, float* panel) {
  const auto* values = static_cast<const uint16_t*>(b.data);
  if (transposed) {
    return transpose_into(panel, b.rows, width, depth / 2, [&](int64_t row, int64_t i) {
      return load_bytes<Floats>(values + (row * b.stride) + (2 * i),
                                2 * std::clamp<int64_t>(b.columns - (2 * i), 0, 2 * kLanes));
    });
  }
  const auto read = [&](int64_t row, int64_t i) {
    const int64_t count = row < b.rows ? std::clamp<int64_t>(b.columns - i, 0, kLanes) : 0;
    return widen(load_bytes<Shorts>(values + (row * b.stride) + i, 2 * count));
  };
  for (int64_t pair = 0; pair < depth / 2; ++pair) {
    for (int64_t i = 0; i < width; i += kLanes) {
      store(cast<Floats>(read(2 * pair, i) | (read((2 * pair) + 1, i) << 16U)), panel + (pair * kPanelColumns) + i);
    }
  }
}

// The rows to give multiply_by_panels at once, in blocks of equal size. More rows repay a panel's packing better.
inline int64_t rows_to_a_block(int64_t rows, int64_t depth) {
  const int64_t most = std::clamp<int64_t>((int64_t{1} << 20) / depth, 256, 1024);
  return padded(count_pieces(rows, count_pieces(rows, most)), kBfloat16Rows);
}

[[gnu::always_inline]] inline void prefetch_to_write(const Row& row, Range columns) {
  for (int64_t byte = 0; byte <= columns.count * size_of(row.dtype); byte += kCacheLine)
    __builtin_prefetch(row.data + (columns.first * size_of(row.dtype)) + byte, 1, 2);
}

// One task's block of a bfloat16 matmul. The left factor's rows are copied once, and then stream past each panel.
//
//   copy(row, to)                            copies the `depth` terms of a row of the left factor
//   pack(terms, columns, count, width, to)   packs those terms and columns, padded to `count` by `width`
//   result(row)                              gives the Row to write
//   finish(row, column, count, sums)         gives the values to write there
template <typename Copy, typename Pack, typename Result, typename Finish>
void multiply_by_panels(int64_t rows, Range columns, int64_t depth, Copy copy, Pack pack, Result result,
                        Finish finish) {
  const int64_t multiple = bfloat16_multiple();
  const int64_t all_terms = padded(depth, multiple);
  const int64_t stride = stride_for(all_terms);
  const int64_t step = padded(count_pieces(depth, count_pieces(depth, 2 * kBfloat16Depth)), 128);
  const int64_t all_rows = padded(rows, multiple);
  float* panel = workspace(Workspace::OfMatmul, ((step / 2) + all_rows) * kPanelColumns + (all_rows * stride / 2));
  float* all_sums = panel + (step / 2 * kPanelColumns);
  auto* left = reinterpret_cast<uint16_t*>(all_sums + (all_rows * kPanelColumns));
  for (int64_t row = 0; row < all_rows; ++row) {
    const int64_t copied = row < rows ? depth : 0;
    if (row < rows) copy(row, left + (row * stride));
    std::memset(left + (row * stride) + copied, 0, 2 * (all_terms - copied));
  }

  for (int64_t column = columns.first; column < columns.end(); column += kPanelColumns) {
    const Range part{column, std::min(kPanelColumns, columns.end() - column)};
    const int64_t width = padded(part.count, std::max<int64_t>(multiple, kLanes));
    for (int64_t term = 0; term < depth; term += step) {
      const Range terms{term, std::min(step, depth - term)};
      const bool is_last = terms.end() == depth;
      pack(terms, part, padded(terms.count, multiple), width, panel);
      for (int64_t first = 0; first < rows; first += kBfloat16Rows) {
        const int64_t end = is_last ? std::min(first + kBfloat16Rows, rows) : first;  // of the rows to write
        for (int64_t row = first; row < end; ++row) prefetch_to_write(result(row), part);
        float* sums = all_sums + (depth > step ? first * kPanelColumns : 0);
        multiply_bfloat16(std::min(kBfloat16Rows, all_rows - first), width, padded(terms.count, multiple),
                          left + (first * stride) + term, stride, panel, sums, kPanelColumns, term > 0);
        for (int64_t row = first; row < end; ++row, sums += kPanelColumns) {
          const Row to = result(row);
          for_vectors(part.count, [&](int64_t i, int64_t n) {
            to.store(finish(row, column + i, n, load(sums + i)), column + i, n);
          });
        }
      }
    }
  }
}

}  // namespace finetune::simd::ISA
