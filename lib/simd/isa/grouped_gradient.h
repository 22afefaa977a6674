#pragma once

#include "simd/isa/expert_shares.h"

// The gradients of the experts' LoRA factors: see kernels/grouped_matmul.h. The sums are as in thin_matmul.h.
namespace finetune::simd::ISA {

// Adds the share's slots from `first` on. The wide rows are read in place. `thin` is space for [kTokensAtOnce, ranks].
inline void add_slots(const kernels::GroupedGradient& call, const ExpertShare& share, int64_t first, float* thin,
                      float* sums) {
  const int64_t ranks = call.thin.columns;
  const Matrix wide = block_of(call.wide, {0, call.wide.rows}, share.columns);
  const auto row = [&](int64_t index) {
    return row_of_slot(wide, call.sorted.count, share.slots[std::min(index, share.count - 1)]).data;
  };
  char* rows[kTokensAtOnce];
  char* coming[kTokensAtOnce];
  for (int i = 0; i < kTokensAtOnce; ++i) {
    rows[i] = row(first + i);
    coming[i] = row(first + kTokensAtOnce + i);
    const Row to(thin + (i * ranks), DType::Float32);
    first + i < share.count ? copy_row({call.thin, share.slots[first + i]}, to, ranks) : clear_row(to, ranks);
  }
  add_outer_products(thin, ranks, rows, coming, wide.dtype, wide.columns, sums);
}

inline void add_grouped_gradient(const kernels::GroupedGradient& call) {
  for_expert_shares(
      call.sorted, call.wide.columns, [&](const ExpertShare& share) __attribute__((flatten)) {
        const int64_t count = padded(share.columns.count, kLanes) * call.thin.columns;
        float* sums = workspace(Workspace::OfTask, count + (kTokensAtOnce * call.thin.columns));
        clear_row({sums, DType::Float32}, count);
        for (int64_t first = 0; first < share.count; first += kTokensAtOnce)
          add_slots(call, share, first, sums + count, sums);
        const int64_t ranks = call.thin.columns;
        const int64_t column_step = call.transposed ? 1 : ranks;
        float* out = call.out + (share.expert * call.wide.columns * ranks) + (share.columns.first * column_step);
        add_sums(sums, ranks, share.columns.count, call.scale, out, call.transposed ? call.wide.columns : 1,
                 column_step);
      });
}

}  // namespace finetune::simd::ISA
