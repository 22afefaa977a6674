#include "ops/noise.h"

#include <ATen/TensorOperators.h>

#include "base/error.h"
#include "kernels/noise.h"
#include "ops/dispatch.h"
#include "ops/random.h"

namespace finetune::ops {

void add_noise(const Tensor& token_keys, const Tensor& row_lengths, uint64_t seed, double alpha, const Tensor& x) {
  ensure(token_keys.numel() == x.size(0) && row_lengths.numel() == x.size(0), "each token has a key and a length");
  const auto kernel = [&](kernels::Stream stream) {
    kernels::add_noise({pointer<int64_t>(token_keys), pointer<int64_t>(row_lengths), seed, static_cast<float>(alpha)},
                       matrix(x), stream);
  };
  dispatch_rows("NEFTune's noise", x, kernel, [&](RowRange rows) {
    const int64_t channels = x.size(1);
    const Tensor draws =
        random_bits(seed, rows(token_keys), channels).to(at::kInt) * 0x1p-31;  // the low 32, with a sign
    rows(x).addcmul_(draws, (rows(row_lengths) * channels).rsqrt().unsqueeze(1), alpha);
  });
}

}  // namespace finetune::ops
