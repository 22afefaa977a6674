#pragma once

#include "simd/isa/expert_shares.h"

// The grouped matmul in bfloat16, which dequantises 4-bit codes straight into the microkernel's panels.
namespace finetune::simd::ISA {

// The forward direction: a panel's columns are rows of the weight.
inline void pack_codes_transposed(const kernels::FourBitWeight& weight, int64_t width, Range rows, Range terms,
                                  float* panel) {
  dequantise_transposed(weight, width, rows, terms, [&](int64_t term, int64_t column, Floats even, Floats odd) {
    store(cast<Floats>((upper_half(even) >> 16U) | upper_half(odd)), panel + (term / 2 * kPanelColumns) + column);
  });
}

// The backward direction: a panel's terms are rows of the weight, and each row's columns lie in one block of codes. So
// the 16 values of a row are rounded once, and then looked up.
inline void pack_codes(const kernels::FourBitWeight& weight, int64_t width, Range rows, Range columns, float* panel) {
  for (int64_t row = 0; row < rows.count; row += 2) {
    const int64_t index = ((rows.first + row) * width) + columns.first;
    Codebook first = scaled(weight.codebook, block_scale(weight.scales, index / kBlockSize));
    Codebook second = scaled(weight.codebook, block_scale(weight.scales, (index + width) / kBlockSize));
    for (Floats& part : first.parts) part = cast<Floats>(upper_half(part) >> 16U);
    for (Floats& part : second.parts) part = cast<Floats>(upper_half(part));
    const auto joined = [](Floats low, Floats high) { return cast<Floats>(cast<Words>(low) | cast<Words>(high)); };
    for (const int64_t own : {index, index + width}) __builtin_prefetch(weight.codes + (own / 2) + kCacheLine, 0, 2);
    for (int64_t i = 0; i < columns.count; i += 2 * kLanes) {
      const Pair low = decode(first, weight.codes + ((index + i) / 2));
      const Pair high = decode(second, weight.codes + ((index + width + i) / 2));
      const auto [left, right] = zip(joined(low.first, high.first), joined(low.second, high.second));
      store(left, panel + (row / 2 * kPanelColumns) + i);
      store(right, panel + (row / 2 * kPanelColumns) + i + kLanes);
    }
  }
}

// Whether the weights can go straight into bfloat16 panels, with no panel or block of codes across a part's edge.
inline bool suits_panels(const kernels::GroupedMatmul& call) {
  return call.out.dtype == DType::BFloat16 && has_bfloat16_matmul() &&
         call.weights.format != ExpertMatrices::Format::EightBit &&
         call.weights.format != ExpertMatrices::Format::Packed && call.weights.rows % kBlockSize == 0 &&
         call.weights.columns % kBlockSize == 0 && call.x.columns + call.u.columns <= kMostPanelDepth;
}

// Packs some terms of an expert's weights, within one part.
inline void pack_weights(const kernels::GroupedMatmul& call, int64_t expert, Range terms, Range columns, float* panel) {
  const ExpertMatrices& weights = call.weights;
  const Range outs = call.backward ? terms : columns;
  const Range ins = call.backward ? columns : terms;
  const int64_t part = (expert * weights.parts) + (outs.first / weights.rows);
  const Range rows{outs.first % weights.rows, outs.count};
  if (weights.format == ExpertMatrices::Format::FourBit)
    return (call.backward ? pack_codes : pack_codes_transposed)(four_bit_part(call, part), weights.columns, rows, ins,
                                                                panel);
  pack_pairs(block_of(dense_part(weights, part, DType::BFloat16), rows, ins), !call.backward, terms.count,
             columns.count, panel);
}

// One matmul computes the base and the adapter: [x, u] [W, scale F]'.
inline void multiply_share_by_panels(const kernels::GroupedMatmul& call, const ExpertShare& share) {
  const int64_t of_x = call.x.columns;
  const int64_t depth = of_x + call.u.columns;
  const auto pack = [&](Range terms, Range columns, int64_t count, int64_t width, float* panel) {
    int64_t term = terms.first;
    for (const int64_t end = std::min(terms.end(), of_x); term < end;) {
      const int64_t in_part = call.backward ? call.weights.rows - (term % call.weights.rows) : end - term;
      const Range run{term, std::min(in_part, end - term)};
      pack_weights(call, share.expert, run, columns, panel + ((term - terms.first) / 2 * kPanelColumns));
      term = run.end();
    }
    if (term == terms.end()) return;
    const int64_t ranks = terms.end() - term;
    TaskSpace space(stride_for(ranks) * stride_for(columns.count));
    const Matrix factor = call.backward ? space.take(DType::BFloat16, ranks, columns.count)
                                        : space.take(DType::BFloat16, columns.count, ranks);
    load_factor(call, share.expert, call.backward ? term - of_x : columns.first,
                call.backward ? columns.first : term - of_x, factor);
    pack_pairs(factor, !call.backward, count - (term - terms.first), width,
               panel + ((term - terms.first) / 2 * kPanelColumns));
  };
  const float* bias = call.bias != nullptr ? call.bias + (share.expert * call.out.columns) : nullptr;
  const int64_t most = rows_to_a_block(share.count, depth);
  for (int64_t first = 0; first < share.count; first += most) {
    const int32_t* slots = share.slots + first;
    const int64_t rows = std::min(most, share.count - first);
    const auto copy = [&](int64_t row, uint16_t* to) {
      if (of_x > 0) copy_slot(call.x, call.sorted.count, slots, row, rows, to);
      if (depth > of_x) copy_slot(call.u, call.sorted.count, slots, row, rows, to + of_x);
    };
    multiply_by_panels(
        rows, share.columns, depth, copy, pack, [&](int64_t row) { return Row(call.out, slots[row]); },
        [&](int64_t row, int64_t column, int64_t count, Floats sums) {
          if (bias == nullptr) return sums;
          return sums +
                 ((call.bias_weights != nullptr ? call.bias_weights[slots[row]] : 1) * load(bias + column, count));
        });
  }
}

}  // namespace finetune::simd::ISA
