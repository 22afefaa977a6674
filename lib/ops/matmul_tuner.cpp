#include "ops/matmul_tuner.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/device.h"
#include "ops/timing.h"

namespace finetune::ops {
namespace {

using cublaslt::Algorithm;
using cublaslt::Matmul;

int64_t next_power_of_two(int64_t size) { return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size))); }

// Only attention has batches. Its keys come in multiples of 256, which can grow without a change of alignment.
Matmul largest_batched(Matmul matmul) {
  for (Matmul::Operand* matrix : {&matmul.a, &matmul.b, &matmul.addend, &matmul.out}) {
    for (int64_t* size : {&matrix->rows, &matrix->columns, &matrix->stride}) {
      if (*size > 0 && *size % 256 == 0) *size = next_power_of_two(*size);
    }
    matrix->batch_stride = std::max(matrix->batch_stride, matrix->rows * matrix->stride);
  }
  return matmul;
}

// The tokens are the rows of `a` as it is stored: those of the result, or else the terms of each sum.
// They are never a contiguous extent, so their number has no bearing on alignment.
bool has_tokens(const Matmul& matmul) { return matmul.batch == 1 && !(matmul.transpose_a && matmul.transpose_b); }

Matmul with_tokens(Matmul matmul, int64_t tokens) {
  matmul.a.rows = tokens;
  if (matmul.transpose_a) {
    matmul.b.rows = tokens;
  } else {
    matmul.out.rows = tokens;
    if (matmul.addend.data != nullptr) matmul.addend.rows = tokens;
  }
  return matmul;
}

Matmul largest_of_kind(const Matmul& matmul) {
  if (has_tokens(matmul)) return with_tokens(matmul, next_power_of_two(matmul.a.rows));
  return matmul.batch > 1 ? largest_batched(matmul) : matmul;
}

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

MatmulAlgorithms& MatmulAlgorithms::of_process() {
  static MatmulAlgorithms algorithms;
  return algorithms;
}

MatmulAlgorithms::Kind MatmulAlgorithms::kind_of(const Matmul& matmul) {
  const Matmul largest = largest_of_kind(matmul);
  Kind kind{largest.transpose_a, largest.transpose_b, largest.row_scales != nullptr, largest.batch,
            largest.addend.data == largest.out.data};
  size_t next = 5;
  for (const Matmul::Operand& matrix : {largest.a, largest.b, largest.addend, largest.out}) {
    kind[next++] = matrix.rows;
    kind[next++] = matrix.columns;
    kind[next++] = matrix.stride;
    kind[next++] = (static_cast<int64_t>(matrix.dtype) * 32) + cublaslt::alignment_of(matrix);
  }
  return kind;
}

std::vector<Algorithm>& MatmulAlgorithms::candidates(const Matmul& matmul) {
  const Kind kind = kind_of(matmul);
  auto found = by_kind.find(kind);
  if (found == by_kind.end()) {
    const Matmul largest = largest_of_kind(matmul);
    found = by_kind.emplace(kind, cublaslt::suggest(largest)).first;
    // The last chunk of some later pass will have fewer tokens, so the first pass asks for those kinds too.
    if (has_tokens(largest) && largest.a.rows > 1) candidates(with_tokens(largest, largest.a.rows / 2));
  }
  std::erase_if(found->second, [&](const Algorithm& algorithm) { return banned.contains(algorithm.id); });
  return found->second;
}

bool MatmulAlgorithms::run(const Matmul& matmul, void* workspace, kernels::Stream stream) {
  const auto runs = [&](const Algorithm& algorithm) {
    return !banned.contains(algorithm.id) && cublaslt::run(matmul, algorithm, workspace, stream);
  };
  if (std::ranges::any_of(candidates(matmul), runs)) return true;
  // An algorithm may refuse fewer tokens than it was suggested for. Scales by row have another route.
  return matmul.row_scales == nullptr && std::ranges::any_of(cublaslt::suggest(matmul), runs);
}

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
