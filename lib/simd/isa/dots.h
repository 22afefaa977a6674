#pragma once

#include "simd/isa/vectors.h"

// Matmuls of few tokens, as in decoding. Their time is that of reading the weights, so dot products read the weights
// once and in order.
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

// Calls body(a range of outputs) on all threads. Memory is slow to get going at the start of each task, so
// the tasks are few, and as many for every thread.
template <typename Body>
void for_output_ranges(int64_t outputs, int64_t work_per_output, Body body) {
  constexpr int64_t kMostWork = 64 * kElementsPerTask;
  const int64_t tasks = padded(count_pieces(outputs * work_per_output, kMostWork), thread_count());
  const int64_t size =
      padded(std::max(count_pieces(2 * kElementsPerTask, work_per_output), count_pieces(outputs, tasks)), kLanes);
  parallel(count_pieces(outputs, size), [&](int64_t task) { body(piece(task, size, outputs)); });
}

// The same, for up to kLanes outputs at a time.
template <typename Body>
void for_output_vectors(int64_t outputs, int64_t work_per_output, Body body) {
  for_output_ranges(outputs, work_per_output, [&](Range own) {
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

}  // namespace finetune::simd::ISA
