#include "ops/noise.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "base/error.h"
#include "kernels/noise.h"
#include "ops/dispatch.h"

namespace finetune::ops {

void add_noise(const Tensor& token_keys, const Tensor& row_lengths, uint64_t seed, double alpha, const Tensor& x) {
  ensure(token_keys.numel() == x.size(0) && row_lengths.numel() == x.size(0), "each token has a key and a length");
  const auto noise = [&] {
    return kernels::Noise{pointer<int64_t>(token_keys), pointer<int64_t>(row_lengths), seed, static_cast<float>(alpha)};
  };
  const auto kernel = [&](kernels::Stream stream) { kernels::add_noise(noise(), matrix(x), stream); };
  dispatch_rows(x, kernel, [&](RowRange rows) {
    const kernels::Noise source = noise();
    const int64_t channels = x.size(1);
    const Tensor draws = at::empty({rows.count, channels});
    auto* data = pointer<float>(draws);
    for (int64_t i = 0; i < draws.numel(); ++i) data[i] = source.draw(rows.first + (i / channels), i % channels);
    rows(x).addcmul_(draws, (rows(row_lengths) * channels).rsqrt().unsqueeze(1), alpha);
  });
}

}  // namespace finetune::ops
