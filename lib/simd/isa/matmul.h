#pragma once

#include "simd/isa/bfloat16_matmul.h"
#include "simd/isa/dots.h"
#include "simd/isa/thin_matmul.h"

// Chooses a matmul's method, and divides the result among the threads.
namespace finetune::simd::ISA {

constexpr int64_t kMostTokensByDots = 16;

// Calls body(rows, columns) for each block of the result, of at most that size. Consecutive blocks read the same rows
// of a. The blocks that would leave threads idle at the end are cut into parts, each of which packs b again.
template <typename Body>
void for_blocks(const Matrix& out, int64_t most_rows, int64_t columns, int64_t threads, Body body) {
  constexpr int64_t kRowMultiple = 48;
  const int64_t rows = padded(count_pieces(out.rows, count_pieces(out.rows, most_rows)), kTileRows);
  const int64_t across = count_pieces(out.columns, columns);
  const int64_t blocks = count_pieces(out.rows, rows) * across;
  const int64_t uncut = (blocks - (out.columns % columns > 0 ? 1 : 0)) / threads * threads;
  const int64_t parts = std::min(threads, count_pieces(rows, kRowMultiple));
  const auto run = [&](int64_t task) {
    const int64_t block = task < uncut ? task : uncut + ((task - uncut) / parts);
    const Range all = piece(block / across, rows, out.rows);
    const int64_t size = padded(count_pieces(all.count, parts), kTileRows);
    const Range own = task < uncut ? Range{0, all.count} : piece((task - uncut) % parts, size, all.count);
    if (own.count > 0) body(Range{all.first + own.first, own.count}, piece(block % across, columns, out.columns));
  };
  if (threads > 1) return parallel(uncut + ((blocks - uncut) * parts), run);
  for (int64_t task = 0; task < blocks; ++task) run(task);
}

// Within another kernel's task, `threads` is 1.
inline void matmul_by_blocks(const Matmul& call, int64_t threads) {
  if (!runs_in_bfloat16(call)) {
    constexpr int64_t kColumns = FloatBlock::kColumns;
    return for_blocks(call.out, FloatBlock::kRows, kColumns, threads, [&](Range rows, Range columns) {
      const int64_t next = columns.first + (threads * kColumns);
      FloatBlock(call, rows, columns, {next, std::clamp<int64_t>(call.out.columns - next, 0, kColumns)}).run();
    });
  }
  if (call.a.stored.columns <= kMostPanelDepth) return matmul_by_panels(call, threads);
  for_blocks(call.out, DeepBlock::kRows, DeepBlock::kColumns, threads,
             [&](Range rows, Range columns) { DeepBlock(call, rows, columns).run(); });
}

inline void matmul(const Matmul& call) {
  if (call.out.rows == 0 || call.out.columns == 0) return;
  if (is_thin(call)) return matmul_by_outer_products(call);
  const bool suits_dots =
      call.b.transposed && !call.a.transposed && call.a.mask.probability == 0 && call.b.codes == nullptr;
  if (suits_dots && call.out.rows <= kMostTokensByDots) return matmul_by_dots(call);
  matmul_by_blocks(call, thread_count());
}

}  // namespace finetune::simd::ISA
