#pragma once

#include "simd/isa/float_matmul.h"

// The gradients of LoRA's factors: thin' wide, summed over the tokens. Packing `wide` would take longer than the
// arithmetic, so its rows are read in place, a few at a time. The sums are held as [vectors, ranks, lanes].
namespace finetune::simd::ISA {

constexpr int kTokensAtOnce = 8;  // so that a load and a store of the sums serve several multiply-adds
constexpr int64_t kMostThinColumns = 32;

// Adds the products of `thin`, which is [kTokensAtOnce, ranks], and `rows`. Prefetches the `coming` rows.
[[gnu::always_inline]] inline void add_outer_products(const float* thin, int64_t ranks,
                                                      char* const (&rows)[kTokensAtOnce],
                                                      char* const (&coming)[kTokensAtOnce], DType dtype,
                                                      int64_t columns, float* sums) {
  with_type(dtype, [&](auto type) {
    for_vectors(columns, [&](int64_t column, int64_t n) {
      Floats values[kTokensAtOnce];
#pragma GCC unroll 8
      for (int i = 0; i < kTokensAtOnce; ++i) {
        values[i] = Row(rows[i], type).load(column, n);
        __builtin_prefetch(coming[i] + (column * size_of(type)), 0, 2);
      }
      for (int64_t rank = 0; rank < ranks; ++rank) {
        float* to = sums + (column * ranks) + (rank * kLanes);
        Floats sum = load(to);
#pragma GCC unroll 8
        for (int i = 0; i < kTokensAtOnce; ++i) sum = multiply_add(splat(thin[(i * ranks) + rank]), values[i], sum);
        store(sum, to);
      }
    });
  });
}

// out += scale * sums, for `columns` columns of the wide factor. The steps are between ranks and columns in `out`.
inline void add_sums(const float* sums, int64_t ranks, int64_t columns, float scale, float* out, int64_t rank_step,
                     int64_t column_step) {
  for_vectors(columns, [&](int64_t column, int64_t n) {
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const float* own = sums + (column * ranks) + (rank * kLanes);
      for (int64_t i = 0; i < n; ++i) out[(rank * rank_step) + ((column + i) * column_step)] += scale * own[i];
    }
  });
}

// Whether the matmul adds a' b to a float32 result with few rows or few columns.
inline bool is_thin(const Matmul& call) {
  return call.a.transposed && !call.b.transposed && call.a.mask.probability == 0 && call.b.codes == nullptr &&
         call.out.dtype == DType::Float32 && call.addend.data == call.out.data &&
         (call.out.rows <= kMostThinColumns || (call.out.columns <= kMostThinColumns && call.b.mask.probability == 0));
}

inline void matmul_by_outer_products(const Matmul& call) {
  const bool a_is_thin =
      call.out.rows <= kMostThinColumns && (call.out.rows <= call.out.columns || call.b.mask.probability > 0);
  const Matrix& thin = (a_is_thin ? call.a : call.b).stored;
  const Factor& wide = a_is_thin ? call.b : call.a;
  const int64_t ranks = thin.columns;
  const int64_t width = wide.stored.columns;
  const int64_t tasks = padded(count_pieces(width * ranks, 6 << 10), thread_count());  // the sums fit the L1 cache
  const int64_t size = padded(count_pieces(width, tasks), 16);
  parallel(
      count_pieces(width, size), [&](int64_t task) __attribute__((flatten)) {
        const Range columns = piece(task, size, width);
        const Matrix block = block_of(wide.stored, {0, thin.rows}, columns);
        float* sums = workspace(Workspace::OfTask, (size * (ranks + kTokensAtOnce)) + (kTokensAtOnce * ranks));
        float* dropped = sums + (size * ranks);
        float* factors = dropped + (size * kTokensAtOnce);
        clear_row({sums, DType::Float32}, size * ranks);
        const bool drops = wide.mask.probability > 0;
        for (int64_t first = 0; first < thin.rows; first += kTokensAtOnce) {
          const Range tokens{first, std::min<int64_t>(kTokensAtOnce, thin.rows - first)};
          if (drops) load_block(wide, tokens, columns, dropped, size);
          char* rows[kTokensAtOnce];
          char* coming[kTokensAtOnce];
          for (int64_t i = 0; i < kTokensAtOnce; ++i) {
            const int64_t own = std::min(i, tokens.count - 1);  // the last row is repeated, times 0
            rows[i] = drops ? reinterpret_cast<char*>(dropped + (own * size)) : Row(block, first + own).data;
            coming[i] = Row(block, first + kTokensAtOnce + i).data;
            const Row to(factors + (i * ranks), DType::Float32);
            i < tokens.count ? copy_row({thin, first + i}, to, ranks) : clear_row(to, ranks);
          }
          add_outer_products(factors, ranks, rows, coming, drops ? DType::Float32 : block.dtype, columns.count, sums);
        }
        const int64_t column_step = a_is_thin ? 1 : call.out.stride;
        add_sums(sums, ranks, columns.count, call.alpha,
                 static_cast<float*>(call.out.data) + (columns.first * column_step), a_is_thin ? call.out.stride : 1,
                 column_step);
      });
}

}  // namespace finetune::simd::ISA
