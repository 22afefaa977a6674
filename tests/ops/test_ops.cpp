#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#undef CHECK  // LibTorch's
#include <catch2/catch.hpp>

#include "kernels/random.h"
#include "ops/checks.h"
#include "ops/lora.h"
#include "ops/rowwise.h"

namespace finetune::ops {
namespace {

void expect_all_pass(const std::vector<CheckResult>& results, size_t at_least = 31) {
  REQUIRE(results.size() >= at_least);
  for (const CheckResult& result : results) {
    INFO(result.name << ": off by " << result.error << ", with " << result.tolerance << " allowed");
    CHECK(result.passed());
  }
}

Tensor kept_by(uint64_t seed, const Tensor& keys) {
  const Tensor out = at::empty({keys.size(0), 512});
  dropout(at::ones(out.sizes()), {keys, seed, 0.25}, out);
  return out.gt(0).to(at::kDouble);
}

}  // namespace

TEST_CASE("every kernel, run on the host, agrees with its reference implementation") {
  const KernelsOnHost on_host;
  expect_all_pass(check_kernels(at::kCPU, 90));
}

TEST_CASE("long sums, run on the host, agree with their reference implementations") {
  const KernelsOnHost on_host;
  expect_all_pass(check_long_sums(at::kCPU, 90), 12);
}

TEST_CASE("the CPU's own kernels agree with their reference implementations", "[simd]") {
  expect_all_pass(check_kernels(at::kCPU, 90));
  expect_all_pass(check_long_sums(at::kCPU, 90), 12);
}

TEST_CASE("the CPU's attention methods agree with the reference implementation in float32", "[simd]") {
  expect_all_pass(check_attention(at::kCPU, 90));
}

TEST_CASE("a check fails on NaN") {
  CHECK_FALSE(CheckResult{"", NAN, 1}.passed());
  const Tensor sound = at::ones({3, 1 << 20});  // several blocks
  const Tensor broken = sound.clone();
  broken[1][5].fill_(NAN);
  CHECK(relative_error(sound, sound) == 0);
  CHECK(std::isnan(relative_error(broken, sound)));
  CHECK(std::isnan(relative_error(sound, broken)));
}

TEST_CASE("random bits in tensors are those of the kernels") {
  const Tensor keys = at::arange(-2, 3).mul(int64_t{1} << 40);
  const Tensor bits = random_bits(UINT64_MAX - 5, keys, 7);
  for (int64_t i = 0; i < bits.numel(); ++i) {
    const uint64_t row = kernels::hash_combine(UINT64_MAX - 5, keys[i / 7].item<int64_t>());
    CHECK(static_cast<uint64_t>(bits.view(-1)[i].item<int64_t>()) == kernels::hash_combine(row, i % 7));
  }
}

TEST_CASE("LoRA's term is not lost in the rounding of the residual") {
  // 256 + 0.75 rounds to 256 in bfloat16, so the term would be lost if the base's -256 came last.
  const auto constant = [](double value) { return at::ones({1, 1}, at::kBFloat16).mul(value); };
  const std::vector<LoraModule> modules = {{at::ones({1, 1}), at::ones({1, 1})}};
  for (const bool on_host : {false, true}) {
    std::optional<KernelsOnHost> kernels;
    if (on_host) kernels.emplace();
    const Tensor y = constant(-128);
    add_lora({constant(0.75), constant(1), {modules}}, at::ones({1}).mul(2), constant(256), y);
    CHECK(y.item<float>() == 0.75F);
  }
}

TEST_CASE("dropout keeps the right share, independently by seed, token and channel") {
  const Tensor kept = kept_by(1, at::arange(512));
  const auto mean = [](const Tensor& values) { return values.mean().item<double>(); };
  const auto near = [](double value) { return Approx(value).margin(0.004); };  // four standard errors
  CHECK(mean(kept) == near(0.75));
  CHECK(mean(kept.mul(kept_by(2, at::arange(512)))) == near(0.5625));
  CHECK(mean(kept.mul(kept.roll(1, 0))) == near(0.5625));
  CHECK(mean(kept.mul(kept.roll(1, 1))) == near(0.5625));
  CHECK(kept_by(1, at::arange(100, 103)).equal(kept.slice(0, 100, 103)));
}

TEST_CASE("an arena is a stack that measures its peak and refuses to overflow") {
  Arena arena(at::kCPU, 1024);
  const void* first = nullptr;
  {
    const Arena::Scope scope(arena);
    first = arena.take({3}, at::kFloat).data_ptr();
    arena.take({257}, at::kByte);
  }
  CHECK(arena.take({2, 2}, at::kLong).data_ptr() == first);
  CHECK(arena.peak() == 768);
  CHECK_THROWS_AS(arena.take({769}, at::kByte), std::logic_error);
}

}  // namespace finetune::ops
