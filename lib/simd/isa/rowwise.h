#pragma once

#include "simd/isa/matmul.h"

// The kernels that work row by row or element by element: norms, RoPE, GLU, the loss, LoRA's sum and the optimizer.
namespace finetune::simd::ISA {

inline void copy_rows(const Matrix& from, const int64_t* from_rows, const Matrix& to, const int64_t* to_rows) {
  for_rows(from_rows != nullptr ? to.rows : from.rows, to.columns, [&](int64_t row) {
    copy_row({from, from_rows != nullptr ? from_rows[row] : row}, {to, to_rows != nullptr ? to_rows[row] : row},
             to.columns);
  });
}

inline float inverse_rms(const Row& x, int64_t first, const kernels::Norm& norm) {
  Floats squares{};
  for_vectors(norm.width, [&](int64_t i, int64_t n) {
    const Floats values = x.load(first + i, n);
    squares = multiply_add(values, values, squares);
  });
  return 1 / std::sqrt((sum_of(squares) / static_cast<float>(norm.width)) + norm.eps);
}

// The sum is normalised after rounding to its stored type, so that the backward pass sees the same values.
inline void add_rms_norm(const Matrix& x, const Matrix& branch, const kernels::Norm& norm, const Matrix& sum,
                         const Matrix& out) {
  for_rows(x.rows, x.columns, [&](int64_t row) {
    const Row input(x, row);
    const Row added(branch, row);
    const Row total(sum.data != nullptr ? sum : x, row);
    const Row result(out, row);
    for_vectors(sum.columns, [&](int64_t i, int64_t n) {
      total.store(branch.data != nullptr ? input.load(i, n) + added.load(i, n) : input.load(i, n), i, n);
    });
    for (int64_t first = 0; first < x.columns; first += norm.width) {
      const float scale = inverse_rms(total, first, norm);
      for_vectors(norm.width, [&](int64_t i, int64_t n) {
        result.store(total.load(first + i, n) * scale * load(norm.weight + first + i, n), first + i, n);
      });
    }
  });
}

// With g = dy * weight and r = 1 / rms(x): dx = r (g - x r^2 mean(g x)).
inline void rms_norm_backward(const Matrix& dy, const Matrix& x, const kernels::Norm& norm, bool accumulate,
                              const Matrix& dx) {
  for_rows(x.rows, x.columns, [&](int64_t row) {
    const Row input(x, row);
    const Row incoming(dy, row);
    const Row result(dx, row);
    const auto weighted = [&](int64_t i, int64_t n) { return incoming.load(i, n) * load(norm.weight + i, n); };
    for (int64_t first = 0; first < x.columns; first += norm.width) {
      const float r = inverse_rms(input, first, norm);
      Floats products{};
      for_vectors(norm.width, [&](int64_t i, int64_t n) {
        products = multiply_add(weighted(first + i, n), input.load(first + i, n), products);
      });
      const float projection = sum_of(products) / static_cast<float>(norm.width) * r * r;
      for_vectors(norm.width, [&](int64_t i, int64_t n) {
        const Floats gradient = r * (weighted(first + i, n) - (projection * input.load(first + i, n)));
        result.store(accumulate ? gradient + result.load(first + i, n) : gradient, first + i, n);
      });
    }
  });
}

inline void rope(const Matrix& qkv, const kernels::Rotation& rotation) {
  for_rows(qkv.rows, qkv.columns, [&](int64_t token) {
    const Row row(qkv, token);
    const int64_t pairs = rotation.pairs;
    for_vectors(pairs, [&](int64_t pair, int64_t n) {
      const Floats cos = load(rotation.cos + (token * pairs) + pair, n);
      const Floats sin = load(rotation.sin + (token * pairs) + pair, n) * (rotation.inverse ? -1.0F : 1.0F);
      for (int64_t i = pair; i < rotation.heads * rotation.head_size; i += rotation.head_size) {
        const Floats low = row.load(i, n);
        const Floats high = row.load(i + pairs, n);
        row.store((low * cos) - (high * sin), i, n);
        row.store((high * cos) + (low * sin), i + pairs, n);
      }
    });
  });
}

// The activation and its slope. Both kinds are x sigmoid(z): z = x in SiLU, and a cubic in GELU's tanh form.
inline Pair activate(kernels::Activation activation, Floats x) {
  const bool silu = activation == kernels::Activation::Silu;
  constexpr float kLinear = 1.5957691216F;  // 2 sqrt(2 / pi)
  constexpr float kCubic = 0.044715F * kLinear;
  const Floats gate = sigmoid(silu ? x : x * (kLinear + (kCubic * x * x)));
  const Floats slope_of_z = silu ? splat(1) : kLinear + (3 * kCubic * x * x);
  return {x * gate, gate * (1 + (x * (1 - gate) * slope_of_z))};
}

inline void glu(kernels::Activation activation, const Matrix& gate_up, const Matrix& out) {
  for_rows(out.rows, gate_up.columns, [&](int64_t row) {
    const Row input(gate_up, row);
    const Row result(out, row);
    const int64_t width = out.columns;
    for_vectors(width, [&](int64_t i, int64_t n) {
      result.store(activate(activation, input.load(i, n)).first * input.load(width + i, n), i, n);
    });
  });
}

inline void glu_backward(kernels::Activation activation, const Matrix& dy, const Matrix& gate_up,
                         const Matrix& d_gate_up, const Matrix& out) {
  for_rows(dy.rows, gate_up.columns, [&](int64_t row) {
    const Row input(gate_up, row);
    const Row incoming(dy, row);
    const Row result(d_gate_up, row);
    const Row recomputed(out, row);
    const int64_t width = dy.columns;
    for_vectors(width, [&](int64_t i, int64_t n) {
      const auto [activated, slope] = activate(activation, input.load(i, n));
      const Floats up = input.load(width + i, n);
      const Floats gradient = incoming.load(i, n);
      result.store(gradient * up * slope, i, n);
      result.store(gradient * activated, width + i, n);
      if (recomputed.data != nullptr) recomputed.store(activated * up, i, n);
    });
  });
}

// The gate's value and its slope.
inline Pair open_gate(kernels::Gate function, Floats x) {
  using enum kernels::Gate;
  if (function == Identity) return {x, splat(1)};
  if (function != Sigmoid)
    return activate(function == Silu ? kernels::Activation::Silu : kernels::Activation::GeluTanh, x);
  const Floats value = sigmoid(x);
  return {value, value * (1 - value)};
}

inline void gate(kernels::Gate function, const Matrix& x, const Matrix& gates, const Matrix& out) {
  for_rows(x.rows, x.columns, [&](int64_t row) {
    for_vectors(x.columns, [&](int64_t i, int64_t n) {
      Row(out, row).store(Row(x, row).load(i, n) * open_gate(function, Row(gates, row).load(i, n)).first, i, n);
    });
  });
}

inline void gate_backward(kernels::Gate function, const Matrix& dy, const Matrix& x, const Matrix& gates,
                          const Matrix& dx, const Matrix& d_gates) {
  for_rows(x.rows, x.columns, [&](int64_t row) {
    for_vectors(x.columns, [&](int64_t i, int64_t n) {
      const auto [value, slope] = open_gate(function, Row(gates, row).load(i, n));
      const Floats gradient = Row(dy, row).load(i, n);
      Row(d_gates, row).store(gradient * Row(x, row).load(i, n) * slope, i, n);
      if (dx.data != nullptr) Row(dx, row).store(gradient * value, i, n);
    });
  });
}

inline void cross_entropy(const Matrix& logits, const kernels::CrossEntropy& loss, float* losses) {
  for_rows(logits.rows, logits.columns, [&](int64_t token) {
    const Row row(logits, token);
    const auto capped = [&](int64_t i, int64_t n) {
      return lane_numbers() < static_cast<int>(n) ? soft_capped(row.load(i, n), loss.soft_cap) : splat(-INFINITY);
    };
    Floats peaks = splat(-INFINITY);
    for_vectors(loss.vocabulary, [&](int64_t i, int64_t n) { peaks = larger(peaks, capped(i, n)); });
    const float peak = largest_of(peaks);
    // Terms are summed in runs of 1024, since small terms would be lost against the whole total.
    double total = 0;
    for (int64_t first = 0; first < loss.vocabulary; first += 1024) {
      Floats sums{};
      for_vectors(std::min<int64_t>(1024, loss.vocabulary - first),
                  [&](int64_t i, int64_t n) { sums += exp(capped(first + i, n) - peak); });
      total += sum_of(sums);
    }
    const int64_t label = loss.labels[token];
    losses[token] = static_cast<float>(std::log(total)) + (peak - capped(label, 1)[0]);
    if (loss.gradient_scale == 0) return;

    const auto share = static_cast<float>(1 / total);
    for_vectors(loss.vocabulary, [&](int64_t i, int64_t n) {
      const Floats values = capped(i, n);
      const Floats target = lane_numbers() == static_cast<int>(label - i) ? splat(1) : Floats{};
      row.store(((exp(values - peak) * share) - target) * soft_cap_slope(values, loss.soft_cap) * loss.gradient_scale,
                i, n);
    });
    clear_row({block_of(logits, {token, 1}, {loss.vocabulary, 0}), 0}, logits.columns - loss.vocabulary);
  });
}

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

// `right` may not be transposed.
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

// Updates the moments, and returns the step's direction, to be subtracted from the parameters.
inline Floats advance(const kernels::OptimizerStep& step, Floats gradient, float* first, float* second, int64_t n) {
  const Floats before = load(first, n);
  const Floats mean = (step.keep * before) + (step.admit * gradient);
  store(mean, first, n);
  if (step.rule == kernels::Rule::Sgd) return step.nesterov ? gradient + (step.keep * mean) : mean;
  if (step.rule == kernels::Rule::Lion) {
    const Floats mixed = (step.mix * before) + ((1 - step.mix) * gradient);
    return mixed > 0 ? splat(1) : mixed < 0 ? splat(-1) : Floats{};
  }
  Floats spread = (step.beta2 * load(second, n)) + ((1 - step.beta2) * gradient * gradient);
  store(spread, second, n);
  for (int i = 0; i < kLanes; ++i) spread[i] = std::sqrt(spread[i]);
  return mean / ((spread / step.second_correction) + step.eps);
}

// Ranks must get the same bits even on different processors. So no multiply-add is fused here, and the norm is summed
// in 16 lanes whatever the vector width.
inline void optimize(const kernels::OptimizerBuffers& buffers, const kernels::OptimizerStep& step, float* norm) {
  const int64_t parts = count_pieces(buffers.count, kElementsPerTask);
  float* partials = workspace(Workspace::Shared, 16 * parts);
  parallel(parts, [&](int64_t part) {
    const Range own = piece(part, kElementsPerTask, buffers.count);
    Floats squares[16 / kLanes] = {};
    for_vectors(own.count, [&](int64_t i, int64_t n) {
      const Floats gradient = step.unscale * load(buffers.gradients + own.first + i, n);
      squares[i % 16 / kLanes] += gradient * gradient;
    });
    std::memcpy(partials + (16 * part), squares, sizeof(squares));
  });
  double total = 0;
  for (int64_t i = 0; i < 16 * parts; ++i) total += partials[i];
  *norm = static_cast<float>(std::sqrt(total));

  const bool steps = std::isfinite(*norm);
  const float factor = step.unscale * std::min(step.max_norm / (*norm + 1e-6F), 1.0F);
  parallel(parts, [&](int64_t part) {
    const Range own = piece(part, kElementsPerTask, buffers.count);
    for_vectors(own.count, [&](int64_t offset, int64_t n) {
      const int64_t i = own.first + offset;
      const Floats scaled = factor * load(buffers.gradients + i, n);
      store(Floats{}, buffers.gradients + i, n);
      if (!steps) return;
      const Floats clipped = -larger(-larger(scaled, splat(-step.max_value)), splat(-step.max_value));
      const Floats parameter = load(buffers.parameters + i, n);
      const auto unboosted = static_cast<int>(std::clamp<int64_t>(step.first_boosted - i, 0, kLanes));
      const Floats boost = lane_numbers() < unboosted ? splat(1) : splat(step.boost);
      const Floats direction =
          advance(step, clipped + (step.l2 * parameter), buffers.first_moments + i, buffers.second_moments + i, n);
      store(parameter, buffers.previous + i, n);
      store((parameter * (1 - (boost * step.fade))) - (boost * step.step_size * direction), buffers.parameters + i, n);
    });
  });
}

}  // namespace finetune::simd::ISA
