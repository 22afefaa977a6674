#pragma once

#include "simd/isa/matmul.h"

// How the grouped matmuls divide their work among tasks, and how a task finds its rows and its expert's matrices.
namespace finetune::simd::ISA {

using kernels::ExpertMatrices;

// One expert's slots, and the columns of the result that a task computes for them.
struct ExpertShare {
  int64_t expert;
  const int32_t* slots;
  int64_t count;
  Range columns;
};

// Calls body(ExpertShare) on all threads. Columns are divided only as far as the threads need more tasks.
template <typename Body>
void for_expert_shares(const kernels::ExpertSlots& sorted, int64_t columns, Body body) {
  const int64_t wanted = count_pieces(8 * int64_t{thread_count()}, std::min(sorted.experts, sorted.count));
  const int64_t size = padded(count_pieces(columns, wanted), kBlockSize);
  const int64_t pieces = count_pieces(columns, size);
  parallel(sorted.experts * pieces, [&](int64_t task) {
    const int64_t expert = task / pieces;
    const int64_t count = sorted.offsets[expert + 1] - sorted.offsets[expert];
    if (count > 0)
      body(ExpertShare{expert, sorted.slots + sorted.offsets[expert], count, piece(task % pieces, size, columns)});
  });
}

// Takes matrices from the task's workspace, one after another.
class TaskSpace {
 public:
  explicit TaskSpace(int64_t floats) : next_(workspace(Workspace::OfTask, floats)) {}

  Matrix take(DType dtype, int64_t rows, int64_t columns) {
    const Matrix matrix{next_, dtype, rows, columns, stride_for(columns)};
    next_ += rows * matrix.stride * size_of(dtype) / 4;
    return matrix;
  }

 private:
  float* next_;
};

// `x` has a row for each of `all` slots, or for each token.
inline Row row_of_slot(const Matrix& x, int64_t all, int64_t slot) { return {x, slot / (all / x.rows)}; }

// Copies the row of one of `count` slots. The rows are scattered, so the hardware would not fetch the coming ones.
inline void copy_slot(const Matrix& x, int64_t all, const int32_t* slots, int64_t index, int64_t count, void* to) {
  constexpr int64_t kAhead = 3;
  const int64_t bytes = x.columns * size_of(x.dtype);
  const char* coming = row_of_slot(x, all, slots[std::min(index + kAhead, count - 1)]).data;
  for (int64_t byte = 0; byte < bytes; byte += kCacheLine) __builtin_prefetch(coming + byte, 0, 3);
  std::memcpy(to, row_of_slot(x, all, slots[index]).data, bytes);
}

// One part of an expert's matrix, unless it is quantised.
inline Matrix dense_part(const ExpertMatrices& matrices, int64_t part, DType dtype) {
  return {const_cast<void*>(matrices.of_part(matrices.values, part)),
          matrices.format == ExpertMatrices::Format::Float32 ? DType::Float32 : dtype, matrices.rows, matrices.columns,
          matrices.columns};
}

inline kernels::FourBitWeight four_bit_part(const kernels::GroupedMatmul& call, int64_t part) {
  return {static_cast<const uint8_t*>(call.weights.of_part(call.weights.values, part)),
          call.weights.scales_of_part(part), call.codebook};
}

inline void load_factor(const kernels::GroupedMatmul& call, int64_t expert, int64_t first_row, int64_t column,
                        const Matrix& to) {
  const Matrix from = block_of(dense_part(call.factor, expert, to.dtype), {first_row, to.rows}, {column, to.columns});
  for (int64_t row = 0; row < to.rows; ++row) {
    for_vectors(to.columns,
                [&](int64_t i, int64_t n) { Row(to, row).store(call.scale * Row(from, row).load(i, n), i, n); });
  }
}

}  // namespace finetune::simd::ISA
