#pragma once

#include "simd/isa/dots.h"

// LoRA's steps that are not a matmul with a mask.
namespace finetune::simd::ISA {

inline void place_lora(const kernels::LoraModules& lora, const Matrix& a, const Matrix& b) {
  for (int64_t row = 0; row < a.rows; ++row) clear_row({a, row}, a.columns);
  for (int index = 0; index < lora.count; ++index) {
    const kernels::LoraModule& module = lora.modules[index];
    for (int64_t rank = 0; rank < module.lora_rank; ++rank) {
      const Row to(a, module.first_lora_rank + rank);
      for_vectors(a.columns, [&](int64_t i, int64_t n) { to.store(load(module.a + (rank * a.columns) + i, n), i, n); });
    }
  }
  for_rows(b.rows, 2 * kCacheLine, [&](int64_t row) {
    const Row to(b, row);
    for_vectors(b.columns, [&](int64_t i, int64_t n) { to.store(Floats{}, i, n); });
    for (int index = 0; index < lora.count; ++index) {
      const kernels::LoraModule& module = lora.modules[index];
      if (row < module.first_out || row >= module.first_out + module.out) continue;
      const float* from = module.b + ((row - module.first_out) * module.lora_rank);
      for_vectors(module.lora_rank, [&](int64_t i, int64_t n) {
        to.store(module.scale * load(from + i, n), module.first_lora_rank + i, n);
      });
    }
  });
}

// Without a transposed `right`.
inline void add_lora(const kernels::LoraSum& sum, const Matrix& y) {
  const int64_t width = y.columns;
  for_rows(y.rows, 4 * width, [&](int64_t token) {
    float* total = workspace(Workspace::OfTask, (2 * width) + sum.left.columns);
    float* term = total + width;
    float* left = term + width;
    const Row result(y, token);
    const float scale = sum.row_scales != nullptr ? sum.row_scales[token] : 1;
    for_vectors(width, [&](int64_t i, int64_t n) { store(scale * result.load(i, n), total + i, n); });
    copy_row({sum.left, token}, {left, DType::Float32}, sum.left.columns);
    for (int index = 0; index < sum.lora.count; ++index) {
      const auto& [mask, first_lora_rank, lora_rank] = sum.lora.modules[index];
      clear_row({term, DType::Float32}, width);
      add_weighted_rows(left + first_lora_rank, block_of(sum.right, {first_lora_rank, lora_rank}, {0, width}), term);
      if (mask.probability > 0) drop(mask, token, 0, term, width);
      for_vectors(width, [&](int64_t i, int64_t n) { store(load(total + i, n) + load(term + i, n), total + i, n); });
    }
    const Row residual(sum.residual, token);
    for_vectors(width, [&](int64_t i, int64_t n) {
      result.store(load(total + i, n) + (sum.residual.data != nullptr ? residual.load(i, n) : Floats{}), i, n);
    });
  });
}

}  // namespace finetune::simd::ISA
