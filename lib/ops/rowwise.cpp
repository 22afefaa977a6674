#include "ops/rowwise.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "kernels/noise.h"
#include "ops/dispatch.h"

namespace finetune::ops {
namespace {

void ensure_fits(const Norm& norm, const Operand& out) {
  const int64_t columns = out.values.size(1);
  ensure(norm.weight.numel() == columns && columns % norm.width == 0, "a norm's weight spans whole groups");
  ensure(!out.fp8.defined() || columns == norm.width, "a norm casts to FP8 only with one group");
}

// float32 [rows, groups, width]
Tensor grouped(const Tensor& x, const Norm& norm) { return x.to(at::kFloat).unflatten(1, {-1, norm.width}); }

Tensor inverse_rms(const Tensor& groups, const Norm& norm) {
  return groups.square().mean(-1, /*keepdim=*/true).add_(norm.eps).rsqrt_();
}

Tensor gate_of(const Tensor& gate_up) { return gate_up.narrow(1, 0, gate_up.size(1) / 2); }
Tensor up_of(const Tensor& gate_up) { return gate_up.narrow(1, gate_up.size(1) / 2, gate_up.size(1) / 2); }

Tensor activate(Activation activation, const Tensor& gate) {
  return activation == Activation::Silu ? at::silu(gate) : at::gelu(gate, "tanh");
}

Tensor open_gates(Gate function, const Tensor& gates) {
  if (function == Gate::Identity) return gates;
  return function == Gate::Sigmoid ? gates.sigmoid()
                                   : activate(function == Gate::Silu ? Activation::Silu : Activation::GeluTanh, gates);
}

// int64 wraps like uint64, but its right shift extends the sign, which has to be masked off.
Tensor hash_combine(const Tensor& key, const Tensor& number) {
  const auto mixed = [](const Tensor& bits, int shift, uint64_t factor) {
    const Tensor high = bits.bitwise_right_shift(shift).bitwise_and_(static_cast<int64_t>(UINT64_MAX >> shift));
    return high.bitwise_xor_(bits).mul_(static_cast<int64_t>(factor));
  };
  const Tensor bits = key + ((number + 1) * static_cast<int64_t>(0x9E3779B97F4A7C15ULL));
  return mixed(mixed(mixed(bits, 30, 0xBF58476D1CE4E5B9ULL), 27, 0x94D049BB133111EBULL), 31, 1);
}

constexpr int64_t kCpuBlock = 16 << 10;  // runs on one thread, so the sum's order is the same on all ranks

// Updates the moments, and returns the step's direction, to be subtracted from the parameters.
Tensor advance(const OptimizerStep& step, const Tensor& gradient, const Tensor& first, const Tensor& second) {
  const Tensor mixed = step.rule == kernels::Rule::Lion ? (first * step.mix).add_(gradient, 1 - step.mix) : Tensor();
  first.mul_(step.keep).add_(gradient, step.admit);
  if (step.rule == kernels::Rule::Sgd) return step.nesterov ? gradient.add(first, step.keep) : first;
  if (step.rule == kernels::Rule::Lion) return mixed.sign_();
  second.mul_(step.beta2).addcmul_(gradient, gradient, 1 - step.beta2);
  return first / second.sqrt().div_(step.second_correction).add_(step.eps);
}

void optimize_reference(const OptimizerBuffers& buffers, const OptimizerStep& step, const Tensor& norm_out) {
  const int64_t count = buffers.parameters.numel();
  const int64_t block = norm_out.is_cuda() ? reference_block_rows(at::kCUDA, 1) : kCpuBlock;
  double squares = 0;
  for_chunks(count, block, [&](RowRange part) {
    squares += (part(buffers.gradients) * step.unscale).square_().sum().item<double>();
  });
  const auto norm = static_cast<float>(std::sqrt(squares));
  norm_out.fill_(norm);

  const float factor = step.unscale * std::min(step.max_norm / (norm + 1e-6F), 1.0F);
  const auto apply = [&](RowRange part, float boost) {
    const Tensor parameter = part(buffers.parameters);
    part(buffers.previous).copy_(parameter);
    const Tensor gradient =
        part(buffers.gradients).mul_(factor).clamp_(-step.max_value, step.max_value).add_(parameter, step.l2);
    const Tensor direction = advance(step, gradient, part(buffers.first_moments), part(buffers.second_moments));
    parameter.mul_(1 - (boost * step.fade)).sub_(direction, boost * step.step_size);
  };
  if (std::isfinite(norm)) {
    for_chunks(step.first_boosted, block, [&](RowRange part) { apply(part, 1); });
    for_chunks(count - step.first_boosted, block, [&](RowRange part) {
      apply({step.first_boosted + part.first, part.count}, step.boost);
    });
  }
  buffers.gradients.zero_();
}

}  // namespace

kernels::Norm Norm::for_kernel() const { return {pointer<float>(weight), width, static_cast<float>(eps)}; }

void add_rms_norm(const Tensor& x, const Tensor& branch, const Norm& norm, const Tensor& sum, const Operand& out) {
  ensure_alike(x, {branch, sum, out.values});
  if (!norm.weight.defined()) {
    copy(x, out.values);
    if (branch.defined()) add(branch, out.values);
    if (sum.defined()) copy(out.values, sum);
    return cast_to_fp8(out);
  }
  ensure_fits(norm, out);
  ensure(sum.defined() || !branch.defined(), "a residual sum is kept");
  const auto reference = [&](RowRange rows) {
    const Tensor total = branch.defined() ? rows(x) + rows(branch) : rows(x);
    if (sum.defined()) rows(sum).copy_(total);
    const Tensor groups = grouped(total, norm);
    rows(out.values).copy_((groups * inverse_rms(groups, norm)).flatten(1).mul_(norm.weight));
  };
  dispatch_rows("RMSNorm", out, bind_kernel(kernels::add_rms_norm, x, branch, norm, sum, out.values, out),
                bind_kernel(simd::cpu().add_rms_norm, x, branch, norm, sum, out.values), reference, sum);
}

void rms_norm_backward(const Tensor& dy, const Tensor& x, const Norm& norm, Write write, const Operand& dx) {
  ensure_alike(x, {dy, dx.values});
  const bool accumulate = write == Write::Accumulate;
  if (!norm.weight.defined()) {
    (accumulate ? add : copy)(dy, dx.values);
    return cast_to_fp8(dx);
  }
  ensure_fits(norm, dx);
  const auto kernel = bind_kernel(kernels::rms_norm_backward, dy, x, norm, accumulate, dx.values, dx);
  const auto cpu = bind_kernel(simd::cpu().rms_norm_backward, dy, x, norm, accumulate, dx.values);
  dispatch_rows("RMSNorm's gradient", dx, kernel, cpu, [&](RowRange rows) {
    const Tensor input = grouped(rows(x), norm);
    const Tensor gradient = grouped(rows(dy) * norm.weight, norm);
    const Tensor r = inverse_rms(input, norm);
    const Tensor projection = (gradient * input).mean(-1, /*keepdim=*/true) * r.square();
    const Tensor result = gradient.addcmul_(input, projection, -1).mul_(r).flatten(1);
    rows(dx.values).copy_(accumulate ? result.add_(rows(dx.values)) : result);
  });
}

kernels::Rotation Angles::for_kernel(int64_t heads, int64_t head_size, Direction direction) const {
  return {pointer<float>(cos), pointer<float>(sin), cos.size(1), heads, head_size, direction == Direction::Backward};
}

void rope(const Operand& qkv, const Angles& angles, int64_t heads, int64_t head_size, Direction direction) {
  const int64_t pairs = angles.cos.size(1);
  const bool inverse = direction == Direction::Backward;
  ensure_alike(angles.cos, {angles.sin});
  ensure(angles.cos.is_contiguous() && angles.sin.is_contiguous() && angles.cos.size(0) == qkv.values.size(0) &&
             2 * pairs <= head_size && heads * head_size <= qkv.values.size(1),
         "the angles suit the heads");
  const auto rotation = [&] { return angles.for_kernel(heads, head_size, direction); };
  const auto kernel = bind_kernel(kernels::rope, qkv.values, rotation, qkv);
  const auto cpu = bind_kernel(simd::cpu().rope, qkv.values, rotation);
  dispatch_rows(inverse ? "RoPE's gradient" : "RoPE", qkv, kernel, cpu, [&](RowRange rows) {
    const Tensor by_head = rows(qkv.values).narrow(1, 0, heads * head_size).unflatten(1, {heads, head_size});
    const Tensor low = by_head.narrow(2, 0, pairs);
    const Tensor high = by_head.narrow(2, pairs, pairs);
    const Tensor cos = rows(angles.cos).unsqueeze(1);
    const Tensor sin = rows(angles.sin).unsqueeze(1) * (inverse ? -1 : 1);
    const Tensor turned_low = (low * cos) - (high * sin);
    high.copy_((high * cos) + (low * sin));
    low.copy_(turned_low);
  });
}

void glu(Activation activation, const Tensor& gate_up, const Operand& out) {
  ensure_alike(gate_of(gate_up), {out.values});
  const auto kernel = bind_kernel(kernels::glu, activation, gate_up, out.values, out);
  const auto cpu = bind_kernel(simd::cpu().glu, activation, gate_up, out.values);
  dispatch_rows("GLU", out, kernel, cpu, [&](RowRange rows) {
    const Tensor input = rows(gate_up).to(at::kFloat);
    rows(out.values).copy_(activate(activation, gate_of(input)).mul_(up_of(input)));
  });
}

void gate(Gate function, const Tensor& x, const Tensor& gates, const Tensor& out) {
  ensure_alike(x, {gates, out});
  dispatch_rows("gating", out, bind_kernel(kernels::gate, function, x, gates, out),
                bind_kernel(simd::cpu().gate, function, x, gates, out),
                [&](RowRange rows) { rows(out).copy_(open_gates(function, rows(gates).to(at::kFloat)) * rows(x)); });
}

void gate_backward(Gate function, const Tensor& dy, const Tensor& x, const Tensor& gates, const Tensor& dx,
                   const Tensor& d_gates) {
  ensure_alike(x, {dy, gates, dx, d_gates});
  const auto reference = [&](RowRange rows) {
    const Tensor input = rows(gates).to(at::kFloat);
    const Tensor opened = open_gates(function, input);
    const Tensor of_x = opened * rows(dy);
    Tensor of_gates = rows(dy).to(at::kFloat) * rows(x);
    if (function == Gate::Sigmoid) of_gates *= opened * (1 - opened);
    if (function == Gate::Silu) of_gates = at::silu_backward(of_gates, input);
    if (function == Gate::GeluTanh) of_gates = at::gelu_backward(of_gates, input, "tanh");
    rows(d_gates).copy_(of_gates);
    if (dx.defined()) rows(dx).copy_(of_x);
  };
  dispatch_rows("gating's gradient", d_gates, bind_kernel(kernels::gate_backward, function, dy, x, gates, dx, d_gates),
                bind_kernel(simd::cpu().gate_backward, function, dy, x, gates, dx, d_gates), reference, dx);
}

void glu_backward(Activation activation, const Tensor& dy, const Tensor& gate_up, const Operand& d_gate_up,
                  const Tensor& out) {
  ensure_alike(gate_of(gate_up), {dy, out});
  ensure_alike(gate_up, {d_gate_up.values});
  const auto kernel = bind_kernel(kernels::glu_backward, activation, dy, gate_up, d_gate_up.values, d_gate_up, out);
  const auto cpu = bind_kernel(simd::cpu().glu_backward, activation, dy, gate_up, d_gate_up.values, out);
  const auto reference = [&](RowRange rows) {
    const Tensor input = rows(gate_up).to(at::kFloat);
    const Tensor gate = gate_of(input);
    const Tensor activated = activate(activation, gate);
    const Tensor d_activated = rows(dy) * up_of(input);
    gate_of(rows(d_gate_up.values))
        .copy_(activation == Activation::Silu ? at::silu_backward(d_activated, gate)
                                              : at::gelu_backward(d_activated, gate, "tanh"));
    up_of(rows(d_gate_up.values)).copy_(rows(dy) * activated);
    if (out.defined()) rows(out).copy_(activated.mul_(up_of(input)));
  };
  dispatch_rows("GLU's gradient", d_gate_up, kernel, cpu, reference, out);
}

void cross_entropy(const Tensor& logits, const Tensor& labels, const LossSettings& settings, const Tensor& losses) {
  const int64_t vocabulary = settings.vocabulary;
  const double cap = settings.soft_cap;
  ensure(labels.numel() == logits.size(0) && losses.numel() == logits.size(0) && vocabulary <= logits.size(1),
         "each row of logits has a label and a loss");
  const auto loss = [&] {
    return kernels::CrossEntropy{pointer<int64_t>(labels), vocabulary, static_cast<float>(cap),
                                 static_cast<float>(settings.gradient_scale)};
  };
  const auto reference = [&](RowRange rows) {
    const Tensor real = rows(logits).narrow(1, 0, vocabulary);
    const Tensor capped = cap > 0 ? (real.to(at::kFloat) / cap).tanh_().mul_(cap) : real.to(at::kFloat);
    const Tensor log_probabilities = capped.log_softmax(1);
    const Tensor label = rows(labels).unsqueeze(1);
    rows(losses).copy_(-log_probabilities.gather(1, label).squeeze(1));
    if (settings.gradient_scale == 0) return;

    const Tensor gradient =
        log_probabilities.exp_().scatter_add_(1, label, label.new_full(label.sizes(), -1, at::kFloat));
    if (cap > 0) gradient.mul_(1 - (capped / cap).square_());
    real.copy_(gradient.mul_(settings.gradient_scale));
    rows(logits).slice(1, vocabulary).zero_();
  };
  dispatch_rows("cross-entropy", logits, bind_kernel(kernels::cross_entropy, logits, loss, losses),
                bind_kernel(simd::cpu().cross_entropy, logits, loss, losses), reference, losses);
}

Tensor random_bits(uint64_t seed, const Tensor& token_keys, int64_t count) {
  const Tensor rows = hash_combine(at::full_like(token_keys, static_cast<int64_t>(seed)), token_keys);
  return hash_combine(rows.unsqueeze(1), at::arange(count, token_keys.options()));
}

void add_noise(const Tensor& token_keys, const Tensor& row_lengths, uint64_t seed, double alpha, const Tensor& x) {
  ensure(token_keys.numel() == x.size(0) && row_lengths.numel() == x.size(0), "each token has a key and a length");
  const auto kernel = [&](kernels::Stream stream) {
    kernels::add_noise({pointer<int64_t>(token_keys), pointer<int64_t>(row_lengths), seed, static_cast<float>(alpha)},
                       matrix(x), stream);
  };
  dispatch_rows("NEFTune's noise", x, kernel, {}, [&](RowRange rows) {
    const Tensor draws = random_bits(seed, rows(token_keys), x.size(1)).to(at::kInt) * 0x1p-31;  // the low 32 bits
    rows(x).addcmul_(draws, (rows(row_lengths) * x.size(1)).rsqrt().unsqueeze(1), alpha);
  });
}

kernels::OptimizerBuffers OptimizerBuffers::for_kernel() const {
  return {raw(parameters), raw(gradients), raw(first_moments), raw(second_moments), raw(previous), parameters.numel()};
}

void optimize(const OptimizerBuffers& buffers, const OptimizerStep& step, const Tensor& norm) {
  const auto& [parameters, gradients, first, second, previous] = buffers;
  ensure_alike(parameters, {gradients, first, second, previous});
  const auto kernel = [&](kernels::Stream stream) {
    const Tensor partials = at::empty({kernels::kNormPartials}, norm.options());
    kernels::optimize(raw(buffers), step, raw(partials), raw(norm), stream);
  };
  dispatch("the optimizer's step", {norm, parameters, gradients, first, second, previous}, kernel,
           bind_kernel(simd::cpu().optimize, buffers, step, norm), [&] { optimize_reference(buffers, step, norm); });
}

}  // namespace finetune::ops
