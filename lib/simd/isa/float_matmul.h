#pragma once

#include "simd/isa/quantised.h"

// Matmuls in float32. A block of the result advances along the depth in steps. Each step packs b's part into panels
// that stay in the L2 cache, and then streams a's rows past the panels, six at a time and in place. The packing also
// converts types, transposes, dequantises and applies dropout, so one microkernel serves every case.
namespace finetune::simd::ISA {

// A block of the stored matrix as float32, under its mask. Each row is padded with zeros to whole vectors.
inline void load_block(const Factor& factor, Range rows, Range columns, float* to, int64_t stride) {
  const Matrix block = block_of(factor.stored, rows, columns);
  with_type(block.dtype, [&](auto type) {
    for (int64_t row = 0; row < block.rows; ++row) {
      const Row from(Row(block, row).data, type);
      float* target = to + (row * stride);
      for_vectors(block.columns, [&](int64_t i, int64_t n) { store(from.load(i, n), target + i); });
      if (factor.mask.probability > 0) drop(factor.mask, rows.first + row, columns.first, target, block.columns);
    }
  });
}

// The microkernel's arguments: to = alpha * a panel + from, for six rows of float32. Strides are in floats.
struct Tile {
  const float* a[kTileRows];
  int64_t a_step;   // between terms
  int64_t a_ahead;  // from each row to the row that the next tile will read
  const float* panel;
  int64_t depth;
  float alpha;
  const float* from;  // may be null, or `to`
  int64_t from_stride;
  float* to;
  int64_t to_stride;
};

constexpr int64_t kTermsToALine = kCacheLine / 4;

// Prefetches are spread through the loop, since a burst of them stalls the core: the next rows of a, a part of
// `upcoming`, and the tile's own results.
template <int Vectors>
[[gnu::noinline]] void multiply_tile(const Tile& tile, Prefetcher& upcoming) {
  Floats sums[kTileRows][Vectors] = {};
  const float* panel = tile.panel;
  const int64_t step = tile.a_step;
  const auto add_term = [&](int64_t k) __attribute__((always_inline)) {
    Floats b[Vectors];
    for (int v = 0; v < Vectors; ++v) b[v] = load(panel + (k * kPanelColumns) + (v * kLanes));
#pragma GCC unroll 6
    for (int row = 0; row < kTileRows; ++row) {
      const Floats term = splat(tile.a[row][k * step]);
      for (int v = 0; v < Vectors; ++v) sums[row][v] = multiply_add(term, b[v], sums[row][v]);
    }
  };
  for (int64_t line = 0; line * kTermsToALine < tile.depth; ++line) {
    const int64_t first = line * kTermsToALine;
    for (const float* row : tile.a) __builtin_prefetch(row + tile.a_ahead + first, 0, 2);
    upcoming.fetch_part();
    for (int64_t column = 0; column <= Vectors * kLanes && line < kTileRows; column += kTermsToALine) {
      __builtin_prefetch(tile.to + (line * tile.to_stride) + column, 0, 2);
      if (tile.from != nullptr) __builtin_prefetch(tile.from + (line * tile.from_stride) + column, 0, 2);
    }
    const int64_t end = std::min(tile.depth, first + kTermsToALine);
#pragma GCC unroll 2
    for (int64_t k = first; k < end; ++k) add_term(k);
  }
  const Tile own = tile;  // the stores could otherwise alias its fields
#pragma GCC unroll 6
  for (int row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Floats sum = own.alpha * sums[row][v];
      store(own.from != nullptr ? sum + load(own.from + (row * own.from_stride) + (v * kLanes)) : sum,
            own.to + (row * own.to_stride) + (v * kLanes));
    }
  }
}

// One block of the result. Blocks do not change the order of any sum.
class FloatBlock {
 public:
  // The panels take at most 416 KiB with AVX-512, and 208 KiB with AVX2. A core then reads a byte of `a` in a cycle,
  // which any L3 cache can supply. More rows would repay the packing better, but leave that cache.
  static constexpr int64_t kRows = 1152;
  static constexpr int64_t kColumns = std::max(8 * kLanes, kBlockSize);
  static constexpr int64_t kDepth = 832;

  // `next_columns` are those that this thread will probably have next.
  FloatBlock(const Matmul& call, Range rows, Range columns, Range next_columns)
      : call_(call), rows_(rows), columns_(columns), next_columns_(next_columns) {}

  // Between steps the sums are kept in the result, unless that would round them.
  void run() const {
    const int64_t depth = call_.a.transposed ? call_.a.stored.rows : call_.a.stored.columns;
    const int64_t size = padded(count_pieces(depth, count_pieces(depth, kDepth)), kBlockSize);
    const Matrix out = block_of(call_.out, rows_, columns_);
    const Matrix sums = out.dtype == DType::Float32 ? out : floats_in(sums_, out.rows, out.columns, kColumns);
    const Matrix addend = call_.addend.data != nullptr ? block_of(call_.addend, rows_, columns_) : Matrix{};
    for (int64_t first = 0; first < depth; first += size) {
      const Range terms{first, std::min(size, depth - first)};
      const bool last = terms.end() == depth;
      const Range next =
          last ? Range{0, std::min(size, depth)} : Range{terms.end(), std::min(size, depth - terms.end())};
      const Matrix next_of_b = stored_block(call_.b, next, last ? next_columns_ : columns_);
      pack(terms);
      multiply(terms, first == 0 ? addend : sums, last ? out : sums, call_.b.codes != nullptr ? Matrix{} : next_of_b);
    }
  }

 private:
  static constexpr int64_t kCopiedRows = 8 * kTileRows;
  static constexpr int64_t kPanel = kPanelColumns * kDepth;
  static constexpr int64_t kCopyOfA = kDepth * (kCopiedRows + 32);

  float* packed(int64_t term, int64_t column) const {
    return panels_ + (column / kPanelColumns * kPanel) + (term * kPanelColumns) + (column % kPanelColumns);
  }

  void pack(Range terms) const {
    const int64_t from_codes = call_.b.codes != nullptr ? pack_codes(terms) : 0;
    const Range rest{terms.first + from_codes, terms.count - from_codes};
    for (int64_t column = 0; column < columns_.count && rest.count > 0; column += kPanelColumns) {
      const Range columns{columns_.first + column, std::min(kPanelColumns, columns_.count - column)};
      if (!call_.b.transposed) {
        load_block(call_.b, rest, columns, packed(from_codes, column), kPanelColumns);
        continue;
      }
      const Matrix b = stored_block(call_.b, rest, columns);
      with_type(b.dtype, [&](auto type) {
        transpose_into(packed(from_codes, column), b.rows, b.rows, b.columns, [&](int64_t row, int64_t i) {
          return Row(static_cast<char*>(b.data) + (row * b.stride * size_of(type)), type)
              .load(i, std::min<int64_t>(kLanes, b.columns - i));
        });
      });
    }
  }

  // Packs those of the terms that the codes hold, and returns their number. The terms that follow them are LoRA's.
  [[gnu::flatten]] int64_t pack_codes(Range terms) const {
    const kernels::FourBitProjection& codes = *call_.b.codes;
    const int64_t width = call_.b.codes_width;
    if (call_.b.transposed) {
      const Range ins{terms.first, std::clamp<int64_t>(width - terms.first, 0, terms.count)};
      for_modules(codes, columns_, [&](int module, Range rows, int64_t first) {
        dequantise_transposed(weight_of(codes, module), width, rows, ins,
                              [&](int64_t term, int64_t column, Floats even, Floats odd) {
                                store(even, packed(term, first + column));
                                store(odd, packed(term + 1, first + column));
                              });
      });
      return ins.count;
    }
    int64_t count = 0;
    for_modules(codes, terms, [&](int module, Range rows, int64_t first) {
      constexpr int64_t kRowsAhead = 32;
      const kernels::FourBitWeight weight = weight_of(codes, module);
      for (int64_t row = 0; row < rows.count; ++row) {
        const uint64_t start = ((rows.first + row) * width) + columns_.first;
        __builtin_prefetch(weight.codes + ((start + (kRowsAhead * width)) / 2));
        __builtin_prefetch(weight.codes + ((start + (kRowsAhead * width) + kColumns - 1) / 2));
        for (int64_t block = 0; block < columns_.count; block += kBlockSize) {
          const Codebook book = scaled(weight.codebook, block_scale(weight.scales, (start + block) / kBlockSize));
          float* to = packed(first + row, block);
#pragma GCC unroll 8
          for (int i = 0; i < kBlockSize; i += 2 * kLanes) {
            const auto [even, odd] = decode(book, weight.codes + ((start + block + i) / 2));
            const auto [low, high] = zip(even, odd);
            store(low, to + (i / kPanelColumns * kPanel) + (i % kPanelColumns));
            store(high, to + (i / kPanelColumns * kPanel) + (i % kPanelColumns) + kLanes);
          }
        }
      }
      count += rows.count;
    });
    return count;
  }

  // That block of a as it is stored, in float32 and under its mask.
  Matrix copy_a(Range rows, Range terms) const {
    const Factor& a = call_.a;
    if (!a.transposed) Prefetcher(stored_block(a, {rows.end(), rows.count}, terms), 1).fetch_part();
    const Range down = a.transposed ? terms : rows;
    const Range across = a.transposed ? rows : terms;
    const int64_t stride = padded(across.count, 32) + 16;  // odd in cache lines, to use all the cache's sets
    load_block(a, down, across, copy_of_a_, stride);
    return floats_in(copy_of_a_, down.count, across.count, stride);
  }

  // to = alpha * (those terms of a) panels + from, while `upcoming` is prefetched.
  [[gnu::flatten]] void multiply(Range terms, const Matrix from, const Matrix to, const Matrix& upcoming) const {
    const Factor& factor = call_.a;
    const bool copies = factor.stored.dtype != DType::Float32 || factor.transposed || factor.mask.probability > 0;
    const int64_t at_once = !copies ? rows_.count : factor.transposed ? kCopiedRows : kTileRows;
    const int64_t tiles = count_pieces(rows_.count, kTileRows) * count_pieces(to.columns, kPanelColumns);
    Prefetcher prefetcher(upcoming, tiles * count_pieces(terms.count, kTermsToALine));
    for (int64_t first = 0; first < rows_.count; first += at_once) {
      const Range rows{rows_.first + first, std::min(at_once, rows_.count - first)};
      const Matrix a = copies ? copy_a(rows, terms) : stored_block(factor, rows, terms);
      const int64_t row_step = factor.transposed ? 1 : a.stride;
      Tile tile{.a_step = factor.transposed ? a.stride : 1,
                .a_ahead = copies ? 0 : kTileRows * a.stride,
                .depth = terms.count,
                .alpha = call_.alpha};
      for (int64_t row = 0; row < rows.count; row += kTileRows) {
        const Range own{first + row, std::min<int64_t>(kTileRows, rows.count - row)};
        for (int64_t i = 0; i < kTileRows; ++i)  // the last row is repeated to fill a tile
          tile.a[i] = static_cast<const float*>(a.data) + ((row + std::min(i, own.count - 1)) * row_step);
        for (int64_t column = 0; column < to.columns; column += kPanelColumns) {
          const Range columns{column, std::min(kPanelColumns, to.columns - column)};
          tile.panel = packed(0, column);
          run_tile(tile, from.data != nullptr ? block_of(from, own, columns) : from, block_of(to, own, columns),
                   prefetcher);
        }
      }
    }
  }

  // The microkernel writes whole tiles of float32. Any other result goes through a buffer.
  static void run_tile(Tile& tile, const Matrix& from, const Matrix& to, Prefetcher& upcoming) {
    constexpr decltype(&multiply_tile<1>) kByVectors[] = {multiply_tile<1>, multiply_tile<2>, multiply_tile<3>,
                                                          multiply_tile<4>};
    const bool direct = to.rows == kTileRows && to.columns % kLanes == 0 && to.dtype == DType::Float32 &&
                        (from.data == nullptr || from.dtype == DType::Float32);
    alignas(kCacheLine) float buffer[kTileRows * kPanelColumns];
    tile.from = direct ? static_cast<const float*>(from.data) : nullptr;
    tile.from_stride = from.stride;
    tile.to = direct ? static_cast<float*>(to.data) : buffer;
    tile.to_stride = direct ? to.stride : kPanelColumns;
    for (int64_t row = 0; row < to.rows && !direct; ++row) prefetch({to, row}, {0, to.columns});
    kByVectors[(to.columns - 1) / kLanes](tile, upcoming);
    for (int64_t row = 0; row < to.rows && !direct; ++row) {
      for_vectors(to.columns, [&](int64_t i, int64_t n) {
        const Floats sum = load(buffer + (row * kPanelColumns) + i);
        Row(to, row).store(from.data != nullptr ? sum + Row(from, row).load(i, n) : sum, i, n);
      });
    }
  }

  const Matmul& call_;
  Range rows_;
  Range columns_;
  Range next_columns_;
  float* panels_ = workspace(Workspace::OfMatmul, (kColumns * (kDepth + kRows)) + kCopyOfA);
  float* copy_of_a_ = panels_ + (kColumns * kDepth);
  float* sums_ = copy_of_a_ + kCopyOfA;
};

}  // namespace finetune::simd::ISA
