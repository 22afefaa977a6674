#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "ops/four_bit.h"

// The numbers that define bitsandbytes' formats.
namespace finetune::ops {

const kernels::Codebook& nf4_codebook() {
  static constexpr kernels::Codebook kNf4 = [] {
    kernels::Codebook book{
        .values = {-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F, -0.28444138169288635F,
                   -0.18477343022823334F, -0.09105003625154495F, 0.0F, 0.07958029955625534F, 0.16093020141124725F,
                   0.24611230194568634F, 0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F,
                   0.7229568362236023F, 1.0F},
        .thresholds = {},
        .codes = 0xFEDCBA9876543210};
    for (int i = 0; i < 15; ++i) book.thresholds[i] = (book.values[i] + book.values[i + 1]) / 2;
    return book;
  }();
  return kNf4;
}

// Bit 3 is the sign, and the other bits are not in order of value.
const kernels::Codebook& fp4_codebook() {
  static constexpr kernels::Codebook kFp4{
      .values = {0.0F, 0.0625F / 12, 8.0F / 12, 1.0F, 4.0F / 12, 6.0F / 12, 2.0F / 12, 3.0F / 12,  //
                 0.0F, -0.0625F / 12, -8.0F / 12, -1.0F, -4.0F / 12, -6.0F / 12, -2.0F / 12, -3.0F / 12},
      .thresholds = {-0.8333333F, -0.583333F, -0.4166667F, -0.29166667F, -0.20833333F, -0.0859375F, -0.00260417F,
                     -1e-37F, 0.00260417F, 0.0859375F, 0.20833333F, 0.29166667F, 0.4166667F, 0.583333F, 0.8333333F},
      .codes = 0x3254761089EFCDAB};
  return kFp4;
}

Tensor scale_levels() {
  static const Tensor levels = [] {
    std::vector<Tensor> parts = {at::zeros({1}), at::ones({1})};
    for (int decade = 0; decade < 7; ++decade) {
      const Tensor edges = at::linspace(0.1, 1, (1 << decade) + 1);
      const Tensor middles = (edges.slice(0, 0, -1) + edges.slice(0, 1)) / 2 * std::pow(10.0, decade - 6);
      parts.insert(parts.end(), {middles, -middles});
    }
    return std::get<0>(at::cat(parts).sort());
  }();
  return levels;
}

}  // namespace finetune::ops
