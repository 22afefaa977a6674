#pragma once

#include "simd/isa/rowwise.h"

// A mixture of experts, around its matmuls: see kernels/routing.h.
namespace finetune::simd::ISA {

// An insertion sort of the best k logits. Few logits get past the last of those.
inline void route(const kernels::Routing& routing) {
  const int64_t experts = routing.logits.columns;
  const int chosen = routing.chosen;
  for_rows(routing.logits.rows, 16 * experts, [&](int64_t token) {
    float* logits = workspace(Workspace::OfTask, experts);
    copy_row({routing.logits, token}, {logits, DType::Float32}, experts);
    int32_t* choices = routing.choices + (token * chosen);
    for (int expert = 0; expert < experts; ++expert) {
      int place = std::min(expert, chosen);
      for (; place > 0 && logits[expert] > logits[choices[place - 1]]; --place) {
        if (place < chosen) choices[place] = choices[place - 1];
      }
      if (place < chosen) choices[place] = expert;
    }

    const float largest = logits[choices[0]];
    Floats totals{};
    for_vectors(experts, [&](int64_t i, int64_t n) {
      const Floats shares = lane_numbers() < static_cast<int>(n) ? exp(load(logits + i, n) - largest) : Floats{};
      store(shares, logits + i, n);
      totals += shares;
    });
    routing.log_sums[token] = largest + std::log(sum_of(totals));
    float total = routing.renormalise ? 0 : sum_of(totals);
    for (int j = 0; j < chosen && routing.renormalise; ++j) total += logits[choices[j]];
    for (int j = 0; j < chosen; ++j) routing.weights[(token * chosen) + j] = logits[choices[j]] / total;
  });
}

// A counting sort. Each offset starts at its expert's end, and moves down as the slots are placed from the last.
inline void sort_slots(const int32_t* choices, const kernels::ExpertSlots& sorted) {
  std::memset(sorted.offsets, 0, sizeof(int32_t) * (sorted.experts + 1));
  for (int slot = 0; slot < sorted.count; ++slot) ++sorted.offsets[choices[slot]];
  for (int expert = 0; expert < sorted.experts; ++expert) sorted.offsets[expert + 1] += sorted.offsets[expert];
  for (int slot = sorted.count - 1; slot >= 0; --slot) sorted.slots[--sorted.offsets[choices[slot]]] = slot;
}

inline void sum_slots(const Matrix& by_slot, float scale, const Matrix& residual, const Matrix& out) {
  const int64_t chosen = by_slot.rows / out.rows;
  for_rows(out.rows, chosen * out.columns, [&](int64_t token) {
    with_type(out.dtype, [&](auto type) {
      char* first = Row(by_slot, token * chosen).data;
      for_vectors(out.columns, [&](int64_t i, int64_t n) {
        Floats sum{};
        for (int64_t j = 0; j < chosen; ++j) sum += Row(first + (j * by_slot.stride * size_of(type)), type).load(i, n);
        const Floats before = residual.data != nullptr ? Row(residual, token).load(i, n) : Floats{};
        Row(out, token).store(before + (scale * sum), i, n);
      });
    });
  });
}

// The GLU's two factors, each beside its slope.
struct GluFactors {
  Pair gate;
  Pair up;
};

inline GluFactors glu_factors(kernels::ExpertGlu glu, Floats gate, Floats up) {
  if (!glu.clamped) return {activate(glu.activation, gate), {up, splat(1)}};
  constexpr float kSharpness = kernels::ExpertGlu::kSharpness;
  const Floats limit = splat(kernels::ExpertGlu::kLimit);
  const auto [silu, slope] = activate(kernels::Activation::Silu, kSharpness * (gate > limit ? limit : gate));
  const Floats below = up > limit ? limit : up;
  const Floats clamped = below < -limit ? -limit : below;
  return {{silu / kSharpness, gate > limit ? Floats{} : slope}, {clamped + 1, clamped == up ? splat(1) : Floats{}}};
}

inline void weighted_glu(kernels::ExpertGlu glu, const Matrix& gate_up, const float* weights, const Matrix& out) {
  for_rows(out.rows, gate_up.columns, [&](int64_t row) {
    const Row input(gate_up, row);
    const Row result(out, row);
    const int64_t width = out.columns;
    const float weight = weights[row];
    for_vectors(width, [&](int64_t i, int64_t n) {
      const auto [gate, up] = glu_factors(glu, input.load(i, n), input.load(width + i, n));
      result.store(weight * gate.first * up.first, i, n);
    });
  });
}

inline void weighted_glu_backward(kernels::ExpertGlu glu, const Matrix& gate_up, const float* weights,
                                  const Matrix& values, const Matrix& d_gate_up, float* d_weights) {
  for_rows(values.rows, gate_up.columns, [&](int64_t row) {
    const Row input(gate_up, row);
    const Row own(values, row);
    const Row result(d_gate_up, row);
    const int64_t width = values.columns;
    const float weight = weights[row];
    Floats d_weight{};
    for_vectors(width, [&](int64_t i, int64_t n) {
      const auto [gate, up] = glu_factors(glu, input.load(i, n), input.load(width + i, n));
      const Floats gradient = own.load(i, n);
      d_weight += gradient * gate.first * up.first;
      result.store(weight * gradient * gate.second * up.first, i, n);
      result.store(weight * gradient * gate.first * up.second, width + i, n);
      own.store(weight * gate.first * up.first, i, n);
    });
    d_weights[row] = sum_of(d_weight);
  });
}

}  // namespace finetune::simd::ISA
