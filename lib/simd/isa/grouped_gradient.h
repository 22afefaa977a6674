#pragma once

#include "simd/isa/expert_shares.h"

// The gradients of the experts' LoRA factors: see kernels/grouped_matmul.h. The sums are always thin' wide, whose rows
// fill the vectors. A task holds its sums as [vectors, ranks, lanes].
namespace finetune::simd::ISA {

constexpr int kSlotsAtOnce = 8;  // so that a load and a store of the sums serve several multiply-adds

// Adds the share's slots from `first` on. The wide rows are read in place. `thin` is space for [kSlotsAtOnce, ranks].
inline void add_slots(const kernels::GroupedGradient& call, const ExpertShare& share, int64_t first, float* thin,
                      float* sums) {
  const int64_t ranks = call.thin.columns;
  const Matrix wide = block_of(call.wide, {0, call.wide.rows}, share.columns);
  const auto row = [&](int64_t index) {
    return row_of_slot(wide, call.sorted.count, share.slots[std::min(index, share.count - 1)]).data;
  };
  char* rows[kSlotsAtOnce];
  char* coming[kSlotsAtOnce];
  for (int i = 0; i < kSlotsAtOnce; ++i) {
    rows[i] = row(first + i);
    coming[i] = row(first + kSlotsAtOnce + i);
    const Row to(thin + (i * ranks), DType::Float32);
    first + i < share.count ? copy_row({call.thin, share.slots[first + i]}, to, ranks) : clear_row(to, ranks);
  }
  with_type(wide.dtype, [&](auto type) {
    for_vectors(wide.columns, [&](int64_t column, int64_t n) {
      Floats values[kSlotsAtOnce];
#pragma GCC unroll 8
      for (int i = 0; i < kSlotsAtOnce; ++i) {
        values[i] = Row(rows[i], type).load(column, n);
        __builtin_prefetch(coming[i] + (column * size_of(type)), 0, 2);
      }
      for (int64_t rank = 0; rank < ranks; ++rank) {
        float* to = sums + (column * ranks) + (rank * kLanes);
        Floats sum = load(to);
#pragma GCC unroll 8
        for (int i = 0; i < kSlotsAtOnce; ++i) sum = multiply_add(splat(thin[(i * ranks) + rank]), values[i], sum);
        store(sum, to);
      }
    });
  });
}

inline void add_sums_to_gradient(const kernels::GroupedGradient& call, const ExpertShare& share, const float* sums) {
  const int64_t ranks = call.thin.columns;
  const int64_t width = call.wide.columns;
  float* out = call.out + (share.expert * width * ranks);
  const int64_t rank_step = call.transposed ? width : 1;
  const int64_t column_step = call.transposed ? 1 : ranks;
  for_vectors(share.columns.count, [&](int64_t column, int64_t n) {
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const float* own = sums + (column * ranks) + (rank * kLanes);
      for (int64_t i = 0; i < n; ++i)
        out[(rank * rank_step) + ((share.columns.first + column + i) * column_step)] += call.scale * own[i];
    }
  });
}

inline void add_grouped_gradient(const kernels::GroupedGradient& call) {
  for_expert_shares(
      call.sorted, call.wide.columns, [&](const ExpertShare& share) __attribute__((flatten)) {
        const int64_t count = padded(share.columns.count, kLanes) * call.thin.columns;
        float* sums = workspace(Workspace::OfTask, count + (kSlotsAtOnce * call.thin.columns));
        clear_row({sums, DType::Float32}, count);
        for (int64_t first = 0; first < share.count; first += kSlotsAtOnce)
          add_slots(call, share, first, sums + count, sums);
        add_sums_to_gradient(call, share, sums);
      });
}

}  // namespace finetune::simd::ISA
