#include "ops/random.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full_like.h>

#include "base/error.h"
#include "kernels/noise.h"
#include "ops/dispatch.h"

namespace finetune::ops {
namespace {

// int64 wraps as uint64 does, but its shift brings in the sign, which is masked off.
Tensor hash_combine(const Tensor& key, const Tensor& number) {
  const auto mixed = [](const Tensor& bits, int shift, uint64_t factor) {
    const Tensor high = bits.bitwise_right_shift(shift).bitwise_and_(static_cast<int64_t>(UINT64_MAX >> shift));
    return high.bitwise_xor_(bits).mul_(static_cast<int64_t>(factor));
  };
  const Tensor bits = key + ((number + 1) * static_cast<int64_t>(0x9E3779B97F4A7C15ULL));
  return mixed(mixed(mixed(bits, 30, 0xBF58476D1CE4E5B9ULL), 27, 0x94D049BB133111EBULL), 31, 1);
}

}  // namespace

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
    const int64_t channels = x.size(1);
    const Tensor draws =
        random_bits(seed, rows(token_keys), channels).to(at::kInt) * 0x1p-31;  // the low 32, with a sign
    rows(x).addcmul_(draws, (rows(row_lengths) * channels).rsqrt().unsqueeze(1), alpha);
  });
}

}  // namespace finetune::ops
