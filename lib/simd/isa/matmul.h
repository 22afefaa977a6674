#pragma once

#include "simd/isa/panels.h"

// Matmuls. With few tokens, as in decoding, the time is that of reading the weights, so dot products read them once and
// in order. With more tokens, BlockMatmul works on blocks that fit the caches.
namespace finetune::simd::ISA {

// The hardware's prefetcher stops at the end of each page, and alone would leave a third of the bandwidth unused.
constexpr int64_t kPrefetchDistance = 4096;

// Lane i is the dot product of x with row i of w, which has no more rows than there are lanes.
inline Floats dots(const float* x, const Matrix& w) {
  Floats sums[kLanes] = {};
  with_type(w.dtype, [&](auto type) {
    const int64_t row_bytes = w.stride * size_of(type);
    for (int64_t first = 0; first < w.rows; first += 4) {  // four rows share each load of x
      char* rows[4];
      for (int i = 0; i < 4; ++i) rows[i] = Row(w, std::min(first + i, w.rows - 1)).data;
      const char* ahead = rows[0] + std::max(4 * row_bytes, kPrefetchDistance);
      Floats four[4] = {};
      for_vectors(w.columns, [&](int64_t k, int64_t n) {
        const Floats values = load(x + k, n);
        for (int i = 0; i < 4; ++i) four[i] = multiply_add(values, Row(rows[i], type).load(k, n), four[i]);
        for (int64_t byte = 0; byte < 4 * kLanes * size_of(type); byte += kCacheLine) {
          __builtin_prefetch(ahead + (4 * k * size_of(type)) + byte, 0, 2);
        }
      });
      for (int i = 0; i < 4; ++i) sums[first + i] = four[i];
    }
  });
  return sum_each(sums);
}

// sum += factors[i] * row i of w, for all its rows.
inline void add_weighted_rows(const float* factors, const Matrix& w, float* sum) {
  with_type(w.dtype, [&](auto type) {
    for_vectors(w.columns, [&](int64_t k, int64_t n) {
      const auto add = [&](int64_t row, Floats to) {
        return multiply_add(splat(factors[row]),
                            Row(static_cast<char*>(w.data) + (row * w.stride * size_of(type)), type).load(k, n), to);
      };
      Floats even = load(sum + k, n);
      Floats odd{};
      for (int64_t row = 0; row + 1 < w.rows; row += 2) {
        even = add(row, even);
        odd = add(row + 1, odd);
      }
      store((w.rows % 2 == 1 ? add(w.rows - 1, even) : even) + odd, sum + k, n);
    });
  });
}

// Calls body(a range of up to kLanes outputs) on all threads.
template <typename Body>
void for_output_vectors(int64_t outputs, int64_t work_per_output, Body body) {
  const int64_t even_share = count_pieces(outputs, 4 * int64_t{thread_count()});
  const int64_t size = padded(
      std::max(count_pieces(2 * kElementsPerTask, work_per_output), std::min<int64_t>(even_share, 1024)), kLanes);
  parallel(count_pieces(outputs, size), [&](int64_t task) {
    const Range own = piece(task, size, outputs);
    for (int64_t i = own.first; i < own.end(); i += kLanes) body(Range{i, std::min<int64_t>(kLanes, own.end() - i)});
  });
}

// Requires a transposed `b` and a row-major `a`.
inline void matmul_by_dots(const Matmul& call) {
  const Matrix& a = call.a.stored;
  float* x = workspace(Workspace::Shared, a.rows * a.columns);
  for (int64_t token = 0; token < a.rows; ++token) {
    copy_row({a, token}, {x + (token * a.columns), DType::Float32}, a.columns);
  }
  for_output_vectors(call.out.columns, a.rows * a.columns, [&](Range outputs) {
    const Matrix w = block_of(call.b.stored, outputs, {0, a.columns});
    for (int64_t token = 0; token < a.rows; ++token) {
      Floats sums = call.alpha * dots(x + (token * a.columns), w);
      if (call.addend.data != nullptr) sums += Row(call.addend, token).load(outputs.first, outputs.count);
      Row(call.out, token).store(sums, outputs.first, outputs.count);
    }
  });
}

// A task computes one block of the result, in float32 sums that stay in the L2 cache, and advances along the depth in
// steps. Each step copies a panel of b into the order that the microkernel reads, and multiplies all rows of a by the
// panel. The copy also converts types, transposes and applies dropout, so one microkernel serves every case.

constexpr int64_t kFloatDepth = 128;  // a panel of AVX-512's width then fits the L1 cache

constexpr int64_t kBfloat16Stride = kBfloat16Depth + 32;

constexpr int64_t kBlockRows = 288;
constexpr int64_t kBlockColumns = 192;
constexpr int64_t kMostTokensByDots = 16;

// Fetches a block into the L2 cache a part at a time, so that the wait for memory is spread over other work.
class Prefetcher {
 public:
  Prefetcher(const Matrix& block, int64_t parts) : block_(block), rows_at_once_(count_pieces(block.rows, parts)) {}

  void fetch_part() {
    const int64_t bytes = block_.columns * size_of(block_.dtype);
    for (const int64_t end = std::min(row_ + rows_at_once_, block_.rows); row_ < end; ++row_) {
      const char* start = Row(block_, row_).data;
      for (int64_t byte = 0; byte < bytes + kCacheLine - 1; byte += kCacheLine) __builtin_prefetch(start + byte, 0, 2);
    }
  }

 private:
  Matrix block_;
  int64_t rows_at_once_;
  int64_t row_ = 0;
};

inline Matrix stored_block(const Factor& factor, Range rows, Range columns) {
  return factor.transposed ? block_of(factor.stored, columns, rows) : block_of(factor.stored, rows, columns);
}

inline bool runs_in_bfloat16(const Matmul& call) {
  const auto suits = [](const Factor& x) { return x.stored.dtype == DType::BFloat16 && x.mask.probability == 0; };
  return suits(call.a) && suits(call.b) && !call.a.transposed && has_bfloat16_matmul();
}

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

// sums[6 rows, Vectors] (+)= a panel. The rows of `a` are anywhere, and their terms `step` apart.
template <int Vectors>
void multiply_tile(const float* const (&a)[kTileRows], int64_t step, const float* panel, int64_t depth, float* sums,
                   bool adds) {
  Floats tile[kTileRows][Vectors] = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    Floats b[Vectors];
    for (int v = 0; v < Vectors; ++v) b[v] = load(panel + (k * kPanelColumns) + (v * kLanes));
#pragma GCC unroll 6
    for (int row = 0; row < kTileRows; ++row) {
      const Floats term = splat(a[row][k * step]);
      for (int v = 0; v < Vectors; ++v) tile[row][v] = multiply_add(term, b[v], tile[row][v]);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      float* to = sums + (row * kPanelColumns) + (v * kLanes);
      store(adds ? tile[row][v] + load(to) : tile[row][v], to);
    }
  }
}

// One block of the result.
class BlockMatmul {
 public:
  BlockMatmul(const Matmul& call, Range rows, Range columns) : call_(call), rows_(rows), columns_(columns) {}

  void run() const {
    const bool bfloat16 = runs_in_bfloat16(call_);
    const int64_t depth = call_.a.transposed ? call_.a.stored.rows : call_.a.stored.columns;
    const int64_t steps = count_pieces(depth, bfloat16 ? kBfloat16Depth : kFloatDepth);
    const int64_t size = padded(count_pieces(depth, steps), bfloat16 ? kBfloat16Tile : 16);
    for (int64_t step = 0; step * size < depth; ++step) {
      const Range terms = piece(step, size, depth);
      const Range next{terms.end(), std::min(size, depth - terms.end())};
      bfloat16 ? add_in_bfloat16(terms, next) : add_in_float32(terms, next);
    }
    write();
  }

 private:
  static constexpr int64_t kSums = kBlockRows * kBlockColumns;  // [panels, rows, panel's columns]
  static constexpr int64_t kCopyOfA = kBlockRows * kBfloat16Stride / 2;
  static constexpr int64_t kPanel = kPanelColumns * kBfloat16Depth / 2;

  int64_t panels() const { return count_pieces(columns_.count, kPanelColumns); }
  Range columns_of(int64_t panel) const {
    const Range own = piece(panel, kPanelColumns, columns_.count);
    return {columns_.first + own.first, own.count};
  }
  float* sums_of(int64_t panel, int64_t row) const { return sums_ + (((panel * kBlockRows) + row) * kPanelColumns); }

  // What to prefetch during a panel: the next panel of b, and a share of the next terms of a.
  struct Upcoming {
    Prefetcher a;
    Prefetcher b;

    void fetch_part() {
      a.fetch_part();
      b.fetch_part();
    }
  };
  Upcoming after(int64_t panel, Range terms, Range next, int64_t parts) const {
    const Range share = piece(panel, count_pieces(rows_.count, panels()), rows_.count);
    const Matrix a = stored_block(call_.a, {rows_.first + share.first, share.count}, next);
    const bool last = panel + 1 == panels();
    const Matrix b = stored_block(call_.b, last ? next : terms, columns_of(last ? 0 : panel + 1));
    return {{next.count > 0 ? a : Matrix{}, parts}, {last && next.count == 0 ? Matrix{} : b, parts}};
  }

  void pack_floats(Range terms, Range columns) const {
    if (!call_.b.transposed) return load_block(call_.b, terms, columns, panel_, kPanelColumns);
    const Matrix b = stored_block(call_.b, terms, columns);
    with_type(b.dtype, [&](auto type) {
      transpose_into(panel_, b.rows, b.rows, b.columns, [&](int64_t row, int64_t i) {
        return Row(static_cast<char*>(b.data) + (row * b.stride * size_of(type)), type)
            .load(i, std::min<int64_t>(kLanes, b.columns - i));
      });
    });
  }

  void add_in_float32(Range terms, Range next) const {
    const Factor& factor = call_.a;
    Matrix a = stored_block(factor, rows_, terms);
    if (a.dtype != DType::Float32 || factor.transposed || factor.mask.probability > 0) {
      a = floats_in(copy_of_a_, a.rows, a.columns, padded(a.columns, 32) + 16);  // odd in cache lines, to use all sets
      load_block(factor, factor.transposed ? terms : rows_, factor.transposed ? rows_ : terms, copy_of_a_, a.stride);
    }
    const int64_t row_step = factor.transposed ? 1 : a.stride;
    const int64_t term_step = factor.transposed ? a.stride : 1;
    constexpr decltype(&multiply_tile<1>) kTiles[] = {multiply_tile<1>, multiply_tile<2>, multiply_tile<3>,
                                                      multiply_tile<4>};
    for (int64_t panel = 0; panel < panels(); ++panel) {
      pack_floats(terms, columns_of(panel));
      const auto tile = kTiles[(columns_of(panel).count - 1) / kLanes];
      Upcoming upcoming = after(panel, terms, next, count_pieces(rows_.count, kTileRows));
      for (int64_t row = 0; row < rows_.count; row += kTileRows) {
        const float* rows[kTileRows];  // the last is repeated to fill a tile
        for (int i = 0; i < kTileRows; ++i) {
          rows[i] = static_cast<const float*>(a.data) + (std::min(row + i, rows_.count - 1) * row_step);
        }
        upcoming.fetch_part();
        tile(rows, term_step, panel_, terms.count, sums_of(panel, row), terms.first > 0);
      }
    }
  }

  void add_in_bfloat16(Range terms, Range next) const {
    const Matrix a = stored_block(call_.a, rows_, terms);
    const int64_t depth = padded(terms.count, kBfloat16Tile);
    auto* copy = reinterpret_cast<uint16_t*>(copy_of_a_);
    for (int64_t row = 0; row < padded(a.rows, kBfloat16Tile); ++row) {
      for (int64_t i = 0; i < depth; i += 2 * kLanes) {
        const int64_t count = row < a.rows ? std::clamp<int64_t>(a.columns - i, 0, 2 * kLanes) : 0;
        store_bytes(load_bytes<Words>(Row(a, row).data + (2 * i), 2 * count), copy + (row * kBfloat16Stride) + i);
      }
    }
    for (int64_t panel = 0; panel < panels(); ++panel) {
      pack_pairs(stored_block(call_.b, terms, columns_of(panel)), call_.b.transposed, depth,
                 padded(columns_of(panel).count, kBfloat16Tile), panel_);
      Upcoming upcoming = after(panel, terms, next, count_pieces(a.rows, kBfloat16Rows));
      for (int64_t row = 0; row < a.rows; row += kBfloat16Rows) {
        upcoming.fetch_part();
        multiply_bfloat16(std::min(kBfloat16Rows, padded(a.rows - row, kBfloat16Tile)),
                          padded(columns_of(panel).count, kBfloat16Tile), depth, copy + (row * kBfloat16Stride),
                          kBfloat16Stride, panel_, sums_of(panel, row), kPanelColumns, terms.first > 0);
      }
    }
  }

  [[gnu::flatten]] void write() const {
    const Matrix out = call_.out;
    const Matrix addend = call_.addend;
    const float alpha = call_.alpha;
    const Range columns = columns_;
    for (int64_t row = 0; row < rows_.count; ++row) {
      const Row to(out, rows_.first + row);
      const Row added(addend, rows_.first + row);
      const float* sums = sums_of(0, row);
      for_vectors(columns.count, [&](int64_t i, int64_t n) {
        const Floats sum = alpha * load(sums + (i / kPanelColumns * kBlockRows * kPanelColumns) + (i % kPanelColumns));
        to.store(addend.data != nullptr ? sum + added.load(columns.first + i, n) : sum, columns.first + i, n);
      });
    }
  }

  const Matmul& call_;
  Range rows_;
  Range columns_;
  float* sums_ = workspace(Workspace::OfMatmul, kSums + kCopyOfA + kPanel);
  float* copy_of_a_ = sums_ + kSums;
  float* panel_ = copy_of_a_ + kCopyOfA;
};

// As matmul_by_blocks, for bfloat16 of a moderate depth.
inline void matmul_by_panels(const Matmul& call, int64_t threads) {
  const Matrix& out = call.out;
  const int64_t depth = call.a.stored.columns;
  const int64_t rows = rows_to_a_block(out.rows, depth);
  const int64_t down = count_pieces(out.rows, rows);
  const int64_t columns =
      padded(count_pieces(out.columns, count_pieces(threads > 1 ? 3 * threads : 1, down)), kPanelColumns);
  const auto multiply = [&](int64_t index) {
    const Range own = piece(index % down, rows, out.rows);
    multiply_by_panels(
        own.count, piece(index / down, columns, out.columns), depth,
        [&](int64_t row, uint16_t* to) { std::memcpy(to, Row(call.a.stored, own.first + row).data, 2 * depth); },
        [&](Range terms, Range part, int64_t count, int64_t width, float* panel) {
          pack_pairs(stored_block(call.b, terms, part), call.b.transposed, count, width, panel);
        },
        [&](int64_t row) { return Row(out, own.first + row); },
        [&](int64_t row, int64_t column, int64_t count, Floats sums) {
          const bool adds = call.addend.data != nullptr;
          return adds ? (call.alpha * sums) + Row(call.addend, own.first + row).load(column, count) : call.alpha * sums;
        });
  };
  const int64_t count = down * count_pieces(out.columns, columns);
  if (threads > 1) return parallel(count, multiply);
  for (int64_t index = 0; index < count; ++index) multiply(index);
}

// Cuts the result into the largest blocks that fit the caches, or into smaller blocks if the threads need more tasks.
// Within another kernel's task, `threads` is 1.
inline void matmul_by_blocks(const Matmul& call, int64_t threads) {
  if (runs_in_bfloat16(call) && call.a.stored.columns <= kMostPanelDepth) return matmul_by_panels(call, threads);
  const Matrix& out = call.out;
  int64_t rows = padded(count_pieces(out.rows, count_pieces(out.rows, kBlockRows)), kBfloat16Tile);
  int64_t columns = kBlockColumns;
  const int64_t wanted = threads > 1 ? 3 * threads : 1;
  const auto count = [&] { return count_pieces(out.rows, rows) * count_pieces(out.columns, columns); };
  while (count() < wanted && columns > 64) columns -= 64;
  while (count() < wanted && rows > 2 * kBfloat16Tile) rows = padded(rows / 2, kBfloat16Tile);
  // Consecutive blocks read the same columns of b, which is the larger factor.
  const auto multiply = [&, down = count_pieces(out.rows, rows)](int64_t index) {
    BlockMatmul(call, piece(index % down, rows, out.rows), piece(index / down, columns, out.columns)).run();
  };
  if (threads > 1) return parallel(count(), multiply);
  for (int64_t index = 0; index < count(); ++index) multiply(index);
}

inline void matmul(const Matmul& call) {
  if (call.out.rows == 0 || call.out.columns == 0) return;
  const bool suits_dots = call.b.transposed && !call.a.transposed && call.a.mask.probability == 0;
  suits_dots&& call.out.rows <= kMostTokensByDots ? matmul_by_dots(call) : matmul_by_blocks(call, thread_count());
}

}  // namespace finetune::simd::ISA
