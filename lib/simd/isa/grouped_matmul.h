#pragma once

#include <optional>

#include "simd/isa/expert_panels.h"
#include "simd/isa/four_bit_dots.h"
#include "simd/isa/packed.h"

// The experts' matmuls: see kernels/grouped_matmul.h. A task has one expert, and works within its core's cache: the
// task gathers a block of the expert's slots, and dequantises one piece of the expert's matrix at a time.
namespace finetune::simd::ISA {

constexpr int64_t kPieceColumns = FloatBlock::kColumns;  // dequantised at once
constexpr int64_t kMostSlotsByDots = 4;  // for an average expert; with more, dequantising first is faster

inline void gather_slots(const Matrix& x, int64_t all, const int32_t* slots, const Matrix& to) {
  for (int64_t row = 0; row < to.rows; ++row) copy_slot(x, all, slots, row, to.rows, Row(to, row).data);
}

inline kernels::PackedWeight packed_part(const kernels::GroupedMatmul& call, int64_t part) {
  const int64_t own = part % call.weights.parts;
  return call.packed[own].moved((part - own) * call.weights.stride);
}

// Fills `to` with the block of an expert's weights that starts at that row and column.
inline void load_weights(const kernels::GroupedMatmul& call, int64_t expert, int64_t first_row, int64_t column,
                         const Matrix& to) {
  const ExpertMatrices& weights = call.weights;
  for (int64_t done = 0; done < to.rows;) {
    const int64_t part = (expert * weights.parts) + ((first_row + done) / weights.rows);
    const int64_t first = (first_row + done) % weights.rows;
    const Range rows{first, std::min(weights.rows - first, to.rows - done)};
    const Matrix target = block_of(to, {done, rows.count}, {0, to.columns});
    const kernels::FourBitWeight four_bit = four_bit_part(call, part);
    for (int64_t row = 0; row < rows.count; ++row) {
      const int64_t index = ((first + row) * weights.columns) + column;
      if (weights.format == ExpertMatrices::Format::FourBit) {
        dequantise_run(four_bit, 1, index, {target, row}, to.columns);
      } else if (weights.format == ExpertMatrices::Format::EightBit) {
        dequantise_run(static_cast<const int8_t*>(weights.of_part(weights.values, part)) + index,
                       four_bit.scales.absmax[first + row], {target, row}, to.columns);
      } else if (weights.format == ExpertMatrices::Format::Packed) {
        dequantise_runs(packed_part(call, part), first + row, {column, to.columns}, {target, row});
      } else {
        copy_row({block_of(dense_part(weights, part, to.dtype), rows, {column, to.columns}), row}, {target, row},
                 to.columns);
      }
    }
    done += rows.count;
  }
}

// Adds the bias to `count` sums of one slot, and stores them from that column on.
inline void write_slot(const kernels::GroupedMatmul& call, int64_t expert, int64_t slot, const float* sums,
                       Range columns) {
  const Row to(call.out, slot);
  const float* bias = call.bias != nullptr ? call.bias + (expert * call.out.columns) + columns.first : nullptr;
  const float weight = call.bias_weights != nullptr ? call.bias_weights[slot] : 1;
  for_vectors(columns.count, [&](int64_t i, int64_t n) {
    to.store(bias != nullptr ? load(sums + i, n) + (weight * load(bias + i, n)) : load(sums + i, n), columns.first + i,
             n);
  });
}

// The slots in one block: as many as keep the gathered rows near the cache, in blocks of equal size.
inline int64_t slots_at_once(int64_t count, int64_t width) {
  const int64_t most = std::clamp<int64_t>((int64_t{1} << 20) / width, FloatBlock::kRows / 4, FloatBlock::kRows);
  return count_pieces(count, count_pieces(count, most));
}

// As in a dense layer, one matmul computes the base and the adapter: [x, u] [W, scale F]'.
inline void multiply_share_by_blocks(const kernels::GroupedMatmul& call, const ExpertShare& share) {
  const DType dtype = call.out.dtype;
  const Range of_x{0, call.x.columns};
  const Range of_u{of_x.end(), call.u.columns};
  const int64_t depth = of_u.end();
  const int64_t most = slots_at_once(share.count, depth);
  TaskSpace space(((most + kPieceColumns) * stride_for(depth)) + ((most + depth) * stride_for(kPieceColumns)));
  const Matrix all_inputs = space.take(dtype, most, depth);
  const Matrix all_sums = space.take(DType::Float32, most, kPieceColumns);
  const Matrix matrices =
      call.backward ? space.take(dtype, depth, kPieceColumns) : space.take(dtype, kPieceColumns, depth);
  const auto part = [&](Range terms, int64_t columns) {
    return call.backward ? block_of(matrices, terms, {0, columns}) : block_of(matrices, {0, columns}, terms);
  };

  for (int64_t first = 0; first < share.count; first += most) {
    const Range rows{0, std::min(most, share.count - first)};
    const int32_t* slots = share.slots + first;
    if (of_x.count > 0) gather_slots(call.x, call.sorted.count, slots, block_of(all_inputs, rows, of_x));
    if (of_u.count > 0) gather_slots(call.u, call.sorted.count, slots, block_of(all_inputs, rows, of_u));
    for (int64_t column = share.columns.first; column < share.columns.end(); column += kPieceColumns) {
      const Range columns{column, std::min(kPieceColumns, share.columns.end() - column)};
      const int64_t stored_row = call.backward ? 0 : column;
      const int64_t stored_column = call.backward ? column : 0;
      if (of_x.count > 0) load_weights(call, share.expert, stored_row, stored_column, part(of_x, columns.count));
      if (of_u.count > 0) load_factor(call, share.expert, stored_row, stored_column, part(of_u, columns.count));
      const Matrix sums = block_of(all_sums, rows, {0, columns.count});
      matmul_by_blocks(
          {{block_of(all_inputs, rows, {0, depth})}, {part({0, depth}, columns.count), !call.backward}, sums},
          /*threads=*/1);
      for (int64_t row = 0; row < rows.count; ++row)
        write_slot(call, share.expert, slots[row], reinterpret_cast<const float*>(Row(sums, row).data), columns);
    }
  }
}

// For decoding: dot products with the weights as they are held.
inline void multiply_share_by_dots(const kernels::GroupedMatmul& call, const ExpertShare& share) {
  const ExpertMatrices& weights = call.weights;
  const bool four_bit = weights.format == ExpertMatrices::Format::FourBit;
  const int64_t width = call.x.columns;
  const int64_t stride = width + call.u.columns;
  const BlockDecoder decoder(call.codebook);
  float* inputs = workspace(Workspace::OfMatmul, share.count * stride);
  for (int64_t row = 0; row < share.count; ++row) {
    const auto input = [&](const Matrix& x) { return row_of_slot(x, call.sorted.count, share.slots[row]); };
    float* own = inputs + (row * stride);
    if (four_bit) {
      order_like_codes(input(call.x), own, width);
    } else if (width > 0) {
      copy_row(input(call.x), {own, DType::Float32}, width);
    }
    if (call.u.columns > 0) copy_row(input(call.u), {own + width, DType::Float32}, call.u.columns);
  }
  const int64_t part_rows = width > 0 ? weights.rows : call.out.columns;
  for (int64_t column = share.columns.first; column < share.columns.end();) {
    const int64_t part = (share.expert * weights.parts) + (column / part_rows);
    const int64_t first = column % part_rows;
    const Range outputs{first, std::min({int64_t{kLanes}, part_rows - first, share.columns.end() - column})};
    const kernels::FourBitWeight codes = four_bit_part(call, part);
    std::optional<CodeRows> code_rows;
    if (four_bit) code_rows.emplace(kernels::FourBitProjection::Module{codes.codes, codes.scales}, outputs, width);
    std::optional<PackedRows> packed;
    if (weights.format == ExpertMatrices::Format::Packed)
      packed.emplace(packed_part(call, part), outputs, width, share.count);
    for (int64_t row = 0; row < share.count; ++row) {
      const float* own = inputs + (row * stride);
      Floats sums{};
      if (code_rows) {
        multiply_codes<1>(decoder, *code_rows, own, nullptr, stride, &sums);
      } else if (packed) {
        sums = packed->times(own);
      } else if (width > 0) {
        sums = dots(own, block_of(dense_part(weights, part, call.out.dtype), outputs, {0, width}));
      }
      if (call.u.columns > 0) {
        const Matrix factor = dense_part(call.factor, share.expert, DType::Float32);
        sums += call.scale * dots(own + width, block_of(factor, {column, outputs.count}, {0, factor.columns}));
      }
      write_slot(call, share.expert, share.slots[row], reinterpret_cast<const float*>(&sums), {column, outputs.count});
    }
    column += outputs.count;
  }
}

inline void grouped_matmul(const kernels::GroupedMatmul& call) {
  const ExpertMatrices::Format format = call.weights.format;
  const bool by_dots = !call.backward && call.sorted.count <= kMostSlotsByDots * call.sorted.experts &&
                       format != ExpertMatrices::Format::EightBit &&
                       (format != ExpertMatrices::Format::FourBit || call.x.columns % kBlockSize == 0);
  for_expert_shares(call.sorted, call.out.columns, [&](const ExpertShare& share) {
    if (by_dots) return multiply_share_by_dots(call, share);
    suits_panels(call) ? multiply_share_by_panels(call, share) : multiply_share_by_blocks(call, share);
  });
}

}  // namespace finetune::simd::ISA
