#pragma once

#include "simd/isa/panels.h"

// Matmuls by oneDNN's bfloat16 microkernel. In its panels, each 32 bits are two consecutive terms of one column.
namespace finetune::simd::ISA {

// AMX takes 16 rows by 32 terms at once, and keeps four such sums. Padding to these also keeps oneDNN's shapes few.
constexpr int64_t kBfloat16Tile = 32;
constexpr int64_t kBfloat16Depth = 640;
constexpr int64_t kBfloat16Rows = 96;      // in one call. Without AMX, the microkernel takes six rows at a time
constexpr int64_t kMostPanelDepth = 8320;  // for multiply_by_panels, which copies whole rows

inline bool runs_in_bfloat16(const Matmul& call) {
  const auto suits = [](const Factor& x) { return x.stored.dtype == DType::BFloat16 && x.mask.probability == 0; };
  return suits(call.a) && suits(call.b) && !call.a.transposed && has_bfloat16_matmul();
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
        for (int64_t row = first; row < end; ++row) prefetch(result(row), part);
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

// For a depth of up to kMostPanelDepth.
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

// One block of the result, for any depth. Its float32 sums stay in the L2 cache while the block advances along the
// depth.
class DeepBlock {
 public:
  static constexpr int64_t kRows = 3 * kBfloat16Rows;
  static constexpr int64_t kColumns = 3 * kPanelColumns;

  DeepBlock(const Matmul& call, Range rows, Range columns) : call_(call), rows_(rows), columns_(columns) {}

  void run() const {
    const int64_t depth = call_.a.stored.columns;
    const int64_t size = padded(count_pieces(depth, count_pieces(depth, kBfloat16Depth)), kBfloat16Tile);
    for (int64_t first = 0; first < depth; first += size)
      add({first, std::min(size, depth - first)}, {first + size, std::clamp<int64_t>(depth - first - size, 0, size)});
    for (int64_t row = 0; row < rows_.count; ++row) {
      const Row to(call_.out, rows_.first + row);
      const Row added(call_.addend, rows_.first + row);
      for_vectors(columns_.count, [&](int64_t i, int64_t n) {
        const Floats sum = call_.alpha * load(sums_of(i / kPanelColumns, row) + (i % kPanelColumns));
        const int64_t column = columns_.first + i;
        to.store(call_.addend.data != nullptr ? sum + added.load(column, n) : sum, column, n);
      });
    }
  }

 private:
  static constexpr int64_t kStride = kBfloat16Depth + 32;
  static constexpr int64_t kSums = kRows * kColumns;  // [panels, rows, panel's columns]
  static constexpr int64_t kCopyOfA = kRows * kStride / 2;
  static constexpr int64_t kPanel = kPanelColumns * kBfloat16Depth / 2;

  Range columns_of(int64_t panel) const {
    const Range own = piece(panel, kPanelColumns, columns_.count);
    return {columns_.first + own.first, own.count};
  }
  float* sums_of(int64_t panel, int64_t row) const { return sums_ + (((panel * kRows) + row) * kPanelColumns); }

  // During a panel, the next panel of b and a share of the next terms of a are prefetched.
  void add(Range terms, Range next) const {
    const Matrix a = stored_block(call_.a, rows_, terms);
    const int64_t depth = padded(terms.count, kBfloat16Tile);
    for (int64_t row = 0; row < padded(a.rows, kBfloat16Tile); ++row) {
      for (int64_t i = 0; i < depth; i += 2 * kLanes) {
        const int64_t count = row < a.rows ? std::clamp<int64_t>(a.columns - i, 0, 2 * kLanes) : 0;
        store_bytes(load_bytes<Words>(Row(a, row).data + (2 * i), 2 * count), copy_of_a_ + (row * kStride) + i);
      }
    }
    const int64_t panels = count_pieces(columns_.count, kPanelColumns);
    const int64_t parts = count_pieces(a.rows, kBfloat16Rows);
    for (int64_t panel = 0; panel < panels; ++panel) {
      const int64_t width = padded(columns_of(panel).count, kBfloat16Tile);
      pack_pairs(stored_block(call_.b, terms, columns_of(panel)), call_.b.transposed, depth, width, panel_);
      const Range share = piece(panel, count_pieces(rows_.count, panels), rows_.count);
      const bool last = panel + 1 == panels;
      Prefetcher next_a(stored_block(call_.a, {rows_.first + share.first, share.count}, next), parts);
      Prefetcher next_b(stored_block(call_.b, last ? next : terms, columns_of(last ? 0 : panel + 1)), parts);
      for (int64_t row = 0; row < a.rows; row += kBfloat16Rows) {
        next_a.fetch_part();
        next_b.fetch_part();
        multiply_bfloat16(std::min(kBfloat16Rows, padded(a.rows - row, kBfloat16Tile)), width, depth,
                          copy_of_a_ + (row * kStride), kStride, panel_, sums_of(panel, row), kPanelColumns,
                          terms.first > 0);
      }
    }
  }

  const Matmul& call_;
  Range rows_;
  Range columns_;
  float* sums_ = workspace(Workspace::OfMatmul, kSums + kPanel + kCopyOfA);
  float* panel_ = sums_ + kSums;
  uint16_t* copy_of_a_ = reinterpret_cast<uint16_t*>(panel_ + kPanel);
};

}  // namespace finetune::simd::ISA
