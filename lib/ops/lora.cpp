#include "ops/lora.h"

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "base/error.h"
#include "kernels/lora.h"
#include "ops/dispatch.h"

namespace finetune::ops {
namespace {

kernels::DropoutMask kernel_mask(const Dropout& dropout) {
  return {pointer<int64_t>(dropout.token_keys), dropout.seed, static_cast<float>(dropout.probability)};
}

Tensor mask_twin(const Dropout& dropout, RowRange rows, int64_t columns) {
  const kernels::DropoutMask mask = kernel_mask(dropout);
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

}  // namespace

void place_lora(std::span<const LoraModule> modules, const Tensor& a, const Tensor& b) {
  ensure(modules.size() <= kernels::LoraModules::kMost && a.size(0) == b.size(1), "the adapters suit the product");
  const auto kernel = [&](kernels::Stream stream) {
    kernels::LoraModules lora{};
    for (const LoraModule& module : modules) {
      lora.modules[lora.count++] = {pointer<float>(module.a),
                                    pointer<float>(module.b),
                                    static_cast<float>(module.scale),
                                    module.rank(),
                                    module.first_rank,
                                    module.out(),
                                    module.first_out};
    }
    kernels::place_lora(lora, matrix(a), matrix(b), stream);
  };
  dispatch(a, kernel, [&] {
    a.zero_();
    b.zero_();
    for (const LoraModule& module : modules) {
      a.narrow(0, module.first_rank, module.rank()).copy_(module.a);
      b.narrow(0, module.first_out, module.out())
          .narrow(1, module.first_rank, module.rank())
          .copy_(module.b * module.scale);
    }
  });
}

void dropout(const Tensor& x, const Dropout& dropout, const Tensor& out) {
  ensure_alike(x, {out});
  ensure(dropout.token_keys.numel() == x.size(0), "each token has a dropout key");
  dispatch_rows(
      out, [&](kernels::Stream stream) { kernels::dropout(matrix(x), kernel_mask(dropout), matrix(out), stream); },
      [&](RowRange rows) { rows(out).copy_(mask_twin(dropout, rows, x.size(1)).mul_(rows(x))); });
}

void add_dropped_product(const Tensor& du, const Tensor& a, const Dropout& dropout, const Tensor& dx) {
  ensure(du.size(0) == dx.size(0) && du.size(1) == a.size(0) && a.size(1) == dx.size(1), "the factors' shapes agree");
  ensure(dropout.token_keys.numel() == dx.size(0), "each token has a dropout key");
  const auto kernel = [&](kernels::Stream stream) {
    kernels::add_dropped_product(matrix(du), matrix(a), kernel_mask(dropout), matrix(dx), stream);
  };
  dispatch_rows(dx, kernel, [&](RowRange rows) {
    rows(dx).addcmul_(rows(du).to(at::kFloat).mm(a.to(at::kFloat)), mask_twin(dropout, rows, dx.size(1)));
  });
}

}  // namespace finetune::ops
