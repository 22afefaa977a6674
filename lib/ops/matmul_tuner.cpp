#include "ops/matmul_tuner.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>
#include <fmt/format.h>

#include <cmath>

#include "ops/device.h"
#include "ops/timing.h"

namespace finetune::ops {
namespace {

constexpr int64_t kProbes = 4;
constexpr size_t kMostTimed = 4;
constexpr double kClearlyFaster = 0.98;  // else the library's own order stands

MatmulTuner* current_tuner = nullptr;

// Freivalds' check: for a few random vectors v, (a b) v must equal a (b v). The twin computes the second in a time that
// goes with the matrices' sizes, not with their product, so a matmul can be checked at its full size.
class Probe {
 public:
  explicit Probe(const MatmulCall& call) : call_(call) {
    const at::Generator generator = at::detail::createCPUGenerator(1);
    const int64_t columns = call.out.size(-1);
    vectors_ = at::randn({columns, kProbes}, generator).div_(std::sqrt(columns)).to(call.out.device());
    if (call.out.dim() == 3) vectors_ = vectors_.expand({call.out.size(0), -1, -1});
    expected_ = times(call.a, times(call.b, vectors_)).mul_(accumulates() ? 2 * call.alpha : call.alpha);
    if (call.row_scales.defined()) expected_.mul_(call.row_scales.unsqueeze(1));
    if (call.addend.defined() && !accumulates()) expected_.add_(times(call.addend, vectors_));
    largest_ = expected_.abs().max().item<double>();
  }

  // Inputs that are not finite, or results near the ends of float16's range, say nothing of an algorithm.
  bool can_judge() const {
    return call_.out.scalar_type() == at::kHalf ? largest_ > 0x1p-14 && largest_ < 0x1p10 : std::isfinite(largest_);
  }

  // Where the result is added to, it is run twice from zero. Nothing, if `run` says that it did not run.
  std::optional<double> error_of(const std::function<bool()>& run) const {
    call_.out.fill_(accumulates() ? 0 : NAN);
    if (!run() || (accumulates() && !run())) return std::nullopt;
    return relative_error(times(call_.out, vectors_), expected_);
  }

 private:
  bool accumulates() const { return call_.addend.defined() && call_.addend.data_ptr() == call_.out.data_ptr(); }

  static Tensor times(const Tensor& matrix, const Tensor& vectors) {
    std::vector<int64_t> shape = matrix.sizes().vec();
    shape.back() = kProbes;
    Tensor result = at::empty(shape, vectors.options());
    MatmulCall{matrix, vectors, result}.run_twin();
    return result;
  }

  const MatmulCall& call_;
  Tensor vectors_;
  Tensor expected_;
  double largest_ = 0;
};

// FP8 tensor cores keep fewer bits of their sums, but no fewer than the bfloat16 result has.
double tolerance_of(const MatmulCall& call) {
  return tolerance_in_a_run(call.a.element_size() == 1 ? at::kBFloat16 : call.a.scalar_type());
}

}  // namespace

MatmulTuner::MatmulTuner(double seconds) : seconds_(seconds) { current_tuner = this; }

MatmulTuner::~MatmulTuner() { current_tuner = nullptr; }

MatmulTuner* MatmulTuner::current() { return current_tuner; }

void MatmulTuner::tune(const MatmulCall& call) {
  const cublaslt::Matmul matmul = call.for_cublaslt();
  MatmulAlgorithms& algorithms = MatmulAlgorithms::of_process();
  if (!tuned_.insert(MatmulAlgorithms::kind_of(matmul)).second || algorithms.candidates(matmul).empty()) return;
  const Probe probe(call);
  if (!probe.can_judge()) return;

  std::vector<cublaslt::Algorithm>& candidates = algorithms.candidates(matmul);
  std::vector<cublaslt::Algorithm> sound;  // the fastest first
  double best = INFINITY;
  for (const cublaslt::Algorithm& candidate : candidates) {
    const bool times = clock_.seconds() < seconds_;
    if (sound.size() >= (times ? kMostTimed : 1)) break;
    if (algorithms.banned.contains(candidate.id)) continue;
    const auto run = [&] {
      return cublaslt::run(matmul, candidate, call.workspace(), current_stream(call.out.device()));
    };
    const std::optional<double> error = probe.error_of(run);
    if (!error) continue;
    const CheckResult result{fmt::format("matmul ({} x {} by {} x {}, cuBLASLt's algorithm {})", call.a.size(-2),
                                         call.a.size(-1), call.b.size(-2), call.b.size(-1), candidate.id),
                             *error, tolerance_of(call)};
    if (!result.passed()) {
      algorithms.banned.insert(candidate.id);
      failures_.push_back(result);
      continue;
    }
    const double seconds = times ? seconds_on_gpu(call.out.device(), run) : best;
    const bool fastest = seconds < best * kClearlyFaster;
    sound.insert(fastest ? sound.begin() : sound.end(), candidate);
    if (fastest) best = seconds;
  }
  if (seconds_ > 0) candidates = sound;  // else the choice must stay what it would be without a tuner
  call.out.zero_();
}

}  // namespace finetune::ops
