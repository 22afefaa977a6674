#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#undef CHECK  // LibTorch's
#include <catch2/catch.hpp>

#include "ops/lora.h"
#include "ops/memory.h"
#include "ops/self_check.h"

namespace finetune::ops {
namespace {

void expect_all_pass(const std::vector<CheckResult>& results) {
  REQUIRE(results.size() > 30);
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

TEST_CASE("every kernel, run on the host, agrees with its twin") { expect_all_pass(check_kernels(at::kCPU, 90)); }

TEST_CASE("every attention method agrees with the plain one") { expect_all_pass(check_attention(at::kCPU, 90)); }

TEST_CASE("a check fails on NaN") { CHECK_FALSE(CheckResult{"", NAN, 1}.passed()); }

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
