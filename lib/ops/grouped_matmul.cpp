#include "ops/grouped_matmul.h"

#include "ops/dispatch.h"

namespace finetune::ops {
namespace {

using kernels::ExpertMatrices;

ExpertMatrices first_part(const Tensor& dense) { return {ExpertMatrices::Format::Dense, dense.data_ptr()}; }

ExpertMatrices first_part(const FourBit& weight) {
  return {ExpertMatrices::Format::FourBit, weight.codes.data_ptr(), weight.for_kernel().scales};
}

ExpertMatrices first_part(const EightBit& weight) {
  return {ExpertMatrices::Format::EightBit, weight.codes.data_ptr(), {pointer<float>(weight.scales)}};
}

ExpertMatrices first_part(const Packed& weight) { return {ExpertMatrices::Format::Packed, weight.codes.data_ptr()}; }

kernels::PackedWeight packed_part(const ExpertWeights* weights, int64_t part) {
  if (weights == nullptr || !std::holds_alternative<const Packed*>(weights->parts.front())) return {};
  return std::get<const Packed*>(weights->parts[part % weights->parts_to_an_expert()])->for_kernel();
}

ExpertMatrices factor_for_kernel(const Tensor& factor) {
  if (!factor.defined()) return {};
  return {.format = ExpertMatrices::Format::Float32,
          .values = pointer<float>(factor),
          .stride = 4 * factor.size(1) * factor.size(2),
          .rows = static_cast<int>(factor.size(1)),
          .columns = static_cast<int>(factor.size(2))};
}

// The reference implementations read the counts on the host, and call body(expert, some of its slots as int64).
template <typename Body>
void for_slots_by_expert(const ExpertSlots& sorted, int64_t widest, const Body& body) {
  const Tensor on_host = sorted.offsets.cpu();
  const int32_t* offsets = pointer<int32_t>(on_host);
  for (int64_t expert = 0; expert < sorted.experts(); ++expert) {
    const Tensor own = sorted.slots.slice(0, offsets[expert], offsets[expert + 1]);
    for_chunks(own.size(0), reference_block_rows(own.device().type(), widest),
               [&](RowRange some) { body(expert, some(own).to(at::kLong)); });
  }
}

// In float32. `x` has a row for each slot or for each token.
Tensor rows_of_slots(const Tensor& x, const ExpertSlots& sorted, const Tensor& slots) {
  return x.index_select(0, slots.div(sorted.count() / x.size(0), "floor")).to(at::kFloat);
}

void multiply_by_expert(const ExpertSlots& sorted, const GroupedMatmul& matmul, int64_t expert, const Tensor& slots,
                        const Tensor& out) {
  const bool forward = matmul.direction == Direction::Forward;
  const auto rounded = [&](const Tensor& values) { return values.to(out.scalar_type()).to(at::kFloat); };
  const Tensor sums = at::zeros({slots.size(0), out.size(1)}, out.options().dtype(at::kFloat));
  if (const ExpertWeights* weights = matmul.weights) {
    const Tensor x = rows_of_slots(matmul.x, sorted, slots);
    const int64_t parts = weights->parts_to_an_expert();
    const int64_t block = reference_block_rows(out.device().type(), 4 * weights->in);
    for (int64_t part = 0, part_rows = weights->out / parts; part < parts; ++part) {
      for_chunks(part_rows, block, [&](RowRange rows) {
        const Tensor values = rounded(dequantised_rows(weights->parts[(expert * parts) + part], rows, weights->in));
        const RowRange outs{(part * part_rows) + rows.first, rows.count};
        forward ? outs.columns(sums).add_(x.mm(values.t())) : sums.addmm_(outs.columns(x), values);
      });
    }
  }
  if (matmul.factor.defined()) {
    const Tensor factor = rounded(matmul.factor[expert] * matmul.scale);
    sums.addmm_(rows_of_slots(matmul.u, sorted, slots), forward ? factor.t() : factor);
  }
  if (matmul.bias.defined()) {
    const Tensor& weights = matmul.bias_weights;
    sums.add_(weights.defined() ? weights.view({-1, 1}).index_select(0, slots) * matmul.bias[expert]
                                : matmul.bias[expert]);
  }
  out.index_copy_(0, slots, sums.to(out.scalar_type()));
}

}  // namespace

kernels::ExpertMatrices ExpertWeights::for_kernel() const {
  const auto of_part = [&](size_t index) {
    return std::visit([](const auto* part) { return first_part(*part); }, parts[std::min(index, parts.size() - 1)]);
  };
  ExpertMatrices all = of_part(0);
  all.parts = static_cast<int>(parts_to_an_expert());
  const int64_t apart = experts > 1 ? all.parts : 1;
  all.stride = (static_cast<const char*>(of_part(apart).values) - static_cast<const char*>(all.values)) / apart;
  all.rows = static_cast<int>(out / all.parts);
  all.columns = static_cast<int>(in);
  const int64_t of_last_expert = std::ssize(parts) - all.parts;
  ensure(all.parts <= 2 && out * in <= UINT32_MAX &&
             all.of_part(all.values, of_last_expert) == of_part(of_last_expert).values,
         "the experts' matrices suit the kernels");
  return all;
}

void grouped_matmul(const ExpertSlots& sorted, const GroupedMatmul& matmul, const Tensor& out) {
  const bool forward = matmul.direction == Direction::Forward;
  const ExpertWeights* weights = matmul.weights;
  const Tensor& factor = matmul.factor;
  const auto agree = [&](const Tensor& x, int64_t outs, int64_t ins) {
    return sorted.count() % x.size(0) == 0 && x.size(1) == (forward ? ins : outs) &&
           out.size(1) == (forward ? outs : ins);
  };
  ensure(out.size(0) == sorted.count() && (weights == nullptr || agree(matmul.x, weights->out, weights->in)) &&
             (!factor.defined() || (agree(matmul.u, factor.size(1), factor.size(2)) && factor.is_contiguous())),
         "a grouped matmul's shapes agree");
  const auto arguments = [&] {
    const auto* const* four_bit = weights != nullptr ? std::get_if<const FourBit*>(weights->parts.data()) : nullptr;
    return kernels::GroupedMatmul{raw(sorted),
                                  !forward,
                                  raw(matmul.x),
                                  weights != nullptr ? weights->for_kernel() : ExpertMatrices(),
                                  four_bit != nullptr ? *(*four_bit)->codebook : kernels::Codebook{},
                                  raw(matmul.u),
                                  factor_for_kernel(factor),
                                  static_cast<float>(matmul.scale),
                                  raw(matmul.bias),
                                  raw(matmul.bias_weights),
                                  raw(out),
                                  {packed_part(weights, 0), packed_part(weights, 1)}};
  };
  // The self-check judges each name once for a shape.
  const char* of_weights = forward ? "the experts' matmul" : "the gradient of the experts' input";
  const char* of_factor = forward ? "the experts' LoRA product" : "the gradient of the experts' LoRA product";
  dispatch(weights != nullptr ? of_weights : of_factor, {out}, bind_kernel(kernels::grouped_matmul, arguments),
           bind_kernel(simd::cpu().grouped_matmul, arguments), [&] {
             const int64_t widest = std::max(out.size(1), (weights != nullptr ? matmul.x : matmul.u).size(1));
             for_slots_by_expert(sorted, widest, [&](int64_t expert, const Tensor& slots) {
               multiply_by_expert(sorted, matmul, expert, slots, out);
             });
           });
}

void add_grouped_gradient(const ExpertSlots& sorted, const Tensor& left, const Tensor& right, double scale,
                          const Tensor& out) {
  ensure(out.is_contiguous() && out.sizes() == at::IntArrayRef{sorted.experts(), left.size(1), right.size(1)},
         "a gradient has its factors' shape");
  const bool transposed =
      right.size(0) < sorted.count() || (left.size(0) == sorted.count() && left.size(1) < right.size(1));
  const auto arguments = [&] {
    return kernels::GroupedGradient{raw(sorted),
                                    raw(transposed ? right : left),
                                    raw(transposed ? left : right),
                                    static_cast<float>(scale),
                                    transposed,
                                    raw(out)};
  };
  dispatch(
      "the gradient of the experts' adapter", {out}, bind_kernel(kernels::add_grouped_gradient, arguments),
      bind_kernel(simd::cpu().add_grouped_gradient, arguments), [&] {
        for_slots_by_expert(sorted, std::max(left.size(1), right.size(1)), [&](int64_t expert, const Tensor& slots) {
          out[expert].addmm_(rows_of_slots(left, sorted, slots).t(), rows_of_slots(right, sorted, slots), 1, scale);
        });
      });
}

}  // namespace finetune::ops
