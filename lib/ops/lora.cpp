#include "ops/lora.h"

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>

#include "ops/dispatch.h"
#include "ops/matmul.h"
#include "ops/rowwise.h"

namespace finetune::ops {
namespace {

int64_t total_lora_rank(const DroppedModules& lora) { return lora.modules.back().ranks().end(); }

// float32 [rows, columns]. On a CPU, a loop is several times as fast as tensor ops.
Tensor mask_reference(const Dropout& dropout, RowRange rows, int64_t columns) {
  const kernels::DropoutMask mask = dropout.for_kernel();
  if (dropout.token_keys.is_cuda()) {
    const Tensor bits = random_bits(dropout.seed, rows(dropout.token_keys), round_up(columns, 4) / 4);
    const Tensor draws =
        bits.unsqueeze(2).bitwise_right_shift(at::arange(0, 64, 16, bits.options())).bitwise_and_(0xFFFF);
    return draws.flatten(1).narrow(1, 0, columns).ge(int64_t{mask.threshold()}).to(at::kFloat).mul_(mask.scale());
  }
  const Tensor factors = at::empty({rows.count, round_up(columns, 4)}, at::kFloat);
  const auto width = static_cast<uint32_t>(factors.size(1));
  auto* data = pointer<float>(factors);
  at::parallel_for(0, rows.count, 1, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const uint64_t key = mask.row_key(rows.first + row);
      for (uint32_t four = 0; four < width / 4; ++four) {  // unrolled, the four channels share their draw
#pragma GCC unroll 4
        for (uint32_t i = 0; i < 4; ++i) data[(row * width) + (4 * four) + i] = mask.factor(key, (4 * four) | i);
      }
    }
  });
  return factors.narrow(1, 0, columns);
}

// Calls body(module, a block of rows, that block of x times the module's mask in float32).
template <typename Body>
void for_dropped_blocks(const Tensor& x, const DroppedModules& lora, Body body) {
  for_chunks(x.size(0), reference_block_rows(x.device().type(), x.size(1)), [&](RowRange rows) {
    for (const LoraModule& module : lora.modules) {
      body(module, rows, mask_reference(lora.dropout.of(module), rows, x.size(1)).mul_(rows(x)));
    }
  });
}

}  // namespace

kernels::LoraModule LoraModule::for_kernel() const {
  return {raw(a), raw(b), static_cast<float>(scale), lora_rank(), first_lora_rank, out(), first_out};
}

// Without dropout, the modules have no masks to keep apart, and are merged into one.
kernels::MaskedModules DroppedModules::for_kernel() const {
  ensure(modules.size() <= kernels::LoraModules::kMost, "a projection has few modules");
  kernels::MaskedModules result{};
  for (const LoraModule& module : modules) {
    if (dropout.probability > 0 || result.count == 0) {
      result.modules[result.count++] = {dropout.of(module).for_kernel(), static_cast<int>(module.first_lora_rank), 0};
    }
    result.modules[result.count - 1].lora_rank += static_cast<int>(module.lora_rank());
  }
  return result;
}

kernels::DropoutMask Dropout::for_kernel() const {
  const bool has_keys = token_keys.defined() && !token_keys.is_meta();
  return {has_keys ? pointer<int64_t>(token_keys) : nullptr, seed, static_cast<float>(probability)};
}

Dropout Dropout::of(const LoraModule& module) const {
  return {token_keys, kernels::hash_combine(seed, module.first_out), probability};
}

void place_lora(std::span<const LoraModule> modules, const Tensor& a, const Tensor& b) {
  ensure(modules.size() <= kernels::LoraModules::kMost && a.size(0) == b.size(1), "the adapters suit the matmul");
  const auto lora = [&] {
    kernels::LoraModules all{};
    for (const LoraModule& module : modules) all.modules[all.count++] = module.for_kernel();
    return all;
  };
  const auto kernel = bind_kernel(kernels::place_lora, lora, a, b);
  dispatch("LoRA's placement", {a, b}, kernel, bind_kernel(simd::cpu().place_lora, lora, a, b), [&] {
    a.zero_();
    b.zero_();
    for (const LoraModule& module : modules) {
      module.ranks()(a).copy_(module.a);
      module.ranks().columns(b.narrow(0, module.first_out, module.out())).copy_(module.b * module.scale);
    }
  });
}

void dropout(const Tensor& x, const Dropout& dropout, const Tensor& out) {
  ensure_alike(x, {out});
  ensure(dropout.token_keys.numel() == x.size(0), "each token has a dropout key");
  dispatch_rows("dropout", out, bind_kernel(kernels::dropout, x, dropout, out), {},
                [&](RowRange rows) { rows(out).copy_(mask_reference(dropout, rows, x.size(1)).mul_(rows(x))); });
}

void dropped_down(const Tensor& x, const Tensor& a, const DroppedModules& lora, const Tensor& u) {
  ensure(lora.dropout.token_keys.numel() == x.size(0) && u.size(0) == x.size(0) && a.size(1) == x.size(1),
         "the down projection's shapes agree");
  const auto kernel = bind_kernel(kernels::dropped_down, x, a, lora, u);
  const auto cpu = [&] {
    for (const LoraModule& module : lora.modules) {
      const simd::Factor dropped{matrix(x), false, lora.dropout.of(module).for_kernel()};
      simd::cpu().matmul({dropped, {matrix(module.ranks()(a)), true}, matrix(module.ranks().columns(u))});
    }
  };
  dispatch("LoRA's down projection", {u.narrow(1, 0, total_lora_rank(lora))}, kernel, cpu, [&] {
    for_dropped_blocks(x, lora, [&](const LoraModule& module, RowRange rows, const Tensor& dropped) {
      module.ranks().columns(rows(u)).copy_(dropped.mm(module.ranks()(a).to(at::kFloat).t()));
    });
  });
}

void add_dropped_a_gradient(const Tensor& du, const Tensor& x, const DroppedModules& lora, Arena& scratch,
                            const Tensor& da) {
  ensure(lora.dropout.token_keys.numel() == x.size(0) && du.size(0) == x.size(0) && da.size(1) == x.size(1),
         "the shapes of A's gradient agree");
  const Arena::Scope scope(scratch);
  const Tensor partials = scratch.take({kernels::count_a_gradient_partials(lora.for_kernel(), x.size(1))}, at::kFloat);
  const auto kernel = bind_kernel(kernels::add_a_gradient, du, x, lora, partials, da);
  const auto cpu = [&] {
    for (const LoraModule& module : lora.modules) {
      const kernels::Matrix sum = matrix(module.ranks()(da));
      const simd::Factor dropped{matrix(x), false, lora.dropout.of(module).for_kernel()};
      simd::cpu().matmul({{matrix(module.ranks().columns(du)), true}, dropped, sum, sum});
    }
  };
  dispatch("LoRA's gradient of A", {da}, kernel, cpu, [&] {
    for_dropped_blocks(x, lora, [&](const LoraModule& module, RowRange rows, const Tensor& dropped) {
      module.ranks()(da).addmm_(module.ranks().columns(rows(du)).to(at::kFloat).t(), dropped);
    });
  });
}

void add_lora(const LoraTerm& term, const Tensor& row_scales, const Tensor& residual, const Tensor& y) {
  const std::span<const LoraModule> modules = term.lora.modules;
  const Dropout& dropout = term.lora.dropout;
  ensure_alike(y, {residual});
  ensure(modules.empty() || (term.left.size(0) == y.size(0) && term.right.size(1) == y.size(1)),
         "LoRA's term has y's shape");
  ensure(dropout.probability == 0 || dropout.token_keys.numel() == y.size(0), "each token has a dropout key");
  const bool transposed = !modules.empty() && term.right.stride(1) != 1;
  const auto arguments = [&] {
    const kernels::Matrix right = matrix(transposed ? term.right.t() : term.right);
    return kernels::LoraSum{raw(term.left), right, transposed, raw(term.lora), raw(row_scales), raw(residual)};
  };
  const auto kernel = bind_kernel(kernels::add_lora, arguments, y);
  const auto cpu = bind_kernel(simd::cpu().add_lora, arguments, y);
  dispatch_rows("LoRA's sum", y, kernel, transposed ? CpuKernel() : cpu, [&](RowRange rows) {
    const Tensor sum = rows(y).to(at::kFloat);
    if (row_scales.defined()) sum.mul_(rows(row_scales).unsqueeze(1));
    for (const LoraModule& module : modules) {
      const RowRange ranks = module.ranks();
      const Tensor product = ranks.columns(rows(term.left)).to(at::kFloat).mm(ranks(term.right).to(at::kFloat));
      sum.add_(dropout.probability > 0 ? product.mul_(mask_reference(dropout.of(module), rows, y.size(1))) : product);
    }
    rows(y).copy_(residual.defined() ? sum.add_(rows(residual)) : sum);
  });
}

void finish(const Unfinished& result, const Tensor& residual) {
  if (!result.is_finished() || residual.defined()) add_lora(result.term, result.row_scales, residual, result.values);
}

void multiply(const Tensor& x, const LoraProduct& product) {
  const auto& [right, lora, result] = product;
  if (lora.modules.empty()) return;
  if (lora.dropout.probability > 0) {
    if (total_lora_rank(lora) < result.size(1)) clear(result);
    return dropped_down(x, right.t(), lora, result);
  }
  const Tensor u = narrow(result, 1, 0, right.size(1));
  if (right.dtype() == x.dtype() || !runs_gpu_code(x.device())) return matmul(x, right, u);
  const MatmulCall call{x, right, u};
  dispatch("LoRA's down projection of few tokens", {u}, bind_kernel(kernels::lora_down, x, right.t(), u), {},
           [&] { call.run_reference(); });
}

void add_gradient(const Tensor& x, const AGradient& gradient) {
  const auto& [du, lora, sum, scratch] = gradient;
  if (lora.modules.empty()) return;
  if (lora.dropout.probability == 0) return matmul(du.t(), x, sum, sum);
  add_dropped_a_gradient(du, x, lora, *scratch, sum);
}

void add_gradient(const Tensor& dy, const BGradient& gradient) {
  for (const LoraModule& module : gradient.modules)
    matmul(dy.narrow(1, module.first_out, module.out()).t(), module.ranks().columns(gradient.u), module.b, module.b,
           module.scale);
}

}  // namespace finetune::ops
