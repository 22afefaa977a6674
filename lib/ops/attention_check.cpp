#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>

#include <bit>
#include <numeric>

#include "ops/checks.h"
#include "ops/device.h"
#include "ops/streams.h"

namespace finetune::ops {
namespace {

constexpr int64_t kTimedRows = 4;
constexpr int64_t kSmallAllocations = 24 << 20;  // which the allocator keeps apart from large blocks
constexpr int64_t kSpareColumns = 8;             // qkv and `out` are views with a stride, as in the model

// A wider model is run on more tokens, and has the memory for them.
int64_t timed_length(const AttentionSetup& setup) {
  return std::clamp<int64_t>(static_cast<int64_t>(std::bit_ceil<uint64_t>(setup.query_width())), 256, 2048);
}

int64_t qkv_width(const AttentionSetup& setup) { return setup.query_width() + (2 * setup.kv_width()); }

// One forward and one backward pass.
struct Trial {
  const AttentionSetup& setup;
  TokenTree tree;
  at::TensorOptions options;
  int64_t tokens = std::accumulate(tree.lengths.begin(), tree.lengths.end(), int64_t{0});
  Attention attention{setup, tree, tokens, options.device()};
  Tensor qkv = at::empty({tokens, qkv_width(setup) + kSpareColumns}, options).narrow(1, 0, qkv_width(setup));
  Tensor d_out = at::empty({tokens, setup.query_width()}, options);
  Tensor out = at::empty({tokens, setup.query_width() + kSpareColumns}, options).narrow(1, 0, setup.query_width());
  Tensor d_qkv = at::empty(qkv.sizes(), options);
  Tensor log_sum = at::empty({tokens, setup.heads}, options.dtype(at::kFloat));

  void run(const AttentionStyle& style) {
    attention.forward(qkv, style, out, log_sum);
    attention.backward(d_out, qkv, out, log_sum, style, d_qkv);
  }
};

}  // namespace

std::string describe(const AttentionSetup& setup) {
  return fmt::format("{} attention", setup.cudnn ? "cuDNN" : name_of(setup.method));
}

AttentionCheck::AttentionCheck(at::ScalarType dtype, const AttentionStyle& style, at::Device device)
    : dtype_(dtype), style_(style), device_(device) {
  if (style.window > 0) cases_.push_back({"a window over a prefix tree", {20, 130, 9, 12, 3}, {-1, 0, 0, 2, 2}, 16});
}

// Returns out, dq, dk, dv and the log-sum-exps.
std::vector<Tensor> AttentionCheck::run(const Case& rows, const AttentionSetup& setup, at::Device device,
                                        at::ScalarType dtype) const {
  Trial trial{setup, {rows.lengths, rows.parents}, at::device(device).dtype(dtype)};
  const at::Generator generator = at::detail::createCPUGenerator(1);
  for (const Tensor& input : {trial.qkv, trial.d_out}) input.copy_(at::randn(input.sizes(), generator).to(dtype_));
  trial.run({style_.scale, rows.window, style_.soft_cap});
  const auto gradients = trial.d_qkv.split_with_sizes({setup.query_width(), setup.kv_width(), setup.kv_width()}, 1);
  return {trial.out, gradients[0], gradients[1], gradients[2], trial.log_sum};
}

std::vector<CheckResult> AttentionCheck::compare(const AttentionSetup& setup, double tolerance) {
  const AttentionSetup plain{setup.heads, setup.kv_heads, setup.head_size, AttentionMethod::Plain, false, at::kCPU, 4};
  std::vector<CheckResult> results;
  for (Case& rows : cases_) {
    if (rows.for_cudnn != setup.cudnn) continue;
    if (rows.expected.empty()) {
      const ReferencesOnly references;
      rows.expected = run(rows, plain, at::kCPU, at::kFloat);
    }
    const std::string shape = fmt::format("{}, heads of {}, {}", c10::toString(dtype_), setup.head_size, rows.name);
    CheckResult& result = results.emplace_back(CheckResult{describe(setup) + " (" + shape + ")", 0, tolerance});
    try {
      const std::vector<Tensor> actual = run(rows, setup, device_, dtype_);
      for (size_t i = 0; i < actual.size() && result.passed(); ++i) {
        const double error = relative_error(actual[i], rows.expected[i].to(device_));
        if (!(error <= result.error)) result.error = error;  // NaN too
      }
    } catch (const c10::Error& error) {
      if (!fatal_gpu_error().empty() || dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) throw;
      result.error = NAN;
      result.refusal = error.what_without_backtrace();
    }
  }
  return results;
}

std::optional<double> AttentionCheck::seconds(const AttentionSetup& setup, bool equal_rows) const {
  const int64_t length = timed_length(setup);
  std::vector<int64_t> lengths;
  for (int64_t row = 0; row < kTimedRows; ++row)
    lengths.push_back(equal_rows ? length : length - (row * length / kTimedRows));
  reset_gpu_memory(device_);
  Trial trial{setup, {lengths}, at::device(device_).dtype(dtype_)};
  const int64_t workspace = Attention::workspace_bytes(setup, {trial.tokens, length, 0, false});
  at::empty({workspace}, at::device(device_).dtype(at::kByte));  // freed at once, so temporaries reuse the block
  trial.qkv.normal_();
  trial.d_out.normal_();
  const auto run = [&] { trial.run({style_.scale, 0, style_.soft_cap}); };
  const int64_t reserved = peak_gpu_memory(device_);
  run();
  if (setup.cudnn && peak_gpu_memory(device_) > reserved + kSmallAllocations) return std::nullopt;
  return seconds_on_gpu(device_, {run}).front();
}

int64_t AttentionCheck::bytes(AttentionSetup setup) {
  const int64_t length = timed_length(setup);
  int64_t workspace = 0;
  for (const AttentionMethod method : {AttentionMethod::Flash, AttentionMethod::Efficient, AttentionMethod::Plain}) {
    setup.method = method;
    workspace = std::max(workspace, Attention::workspace_bytes(setup, {kTimedRows * length, length, length, true}));
  }
  const int64_t token_bytes =
      (2 * (qkv_width(setup) + setup.query_width() + kSpareColumns) * setup.element_size) + (4 * setup.heads);
  return workspace + (kTimedRows * length * token_bytes);
}

}  // namespace finetune::ops
