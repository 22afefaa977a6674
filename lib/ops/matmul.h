#pragma once

#include <map>
#include <set>

#include "base/stopwatch.h"
#include "ops/device.h"
#include "ops/dispatch.h"

namespace finetune::ops {

// out = alpha * a b + addend, summed in float32. `a` and `b` may be transposed views, and `out` may have a wider type.
// `addend` may be undefined, or `out`. With three dimensions, the first is a batch. In FP8, `a` is row-major and `b` is
// transposed. On a CPU, `a` and `b` may differ in type.
void matmul(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& addend = {}, double alpha = 1);

// As matmul, with a.fp8 * a.scales as the left factor. Only sm_90 can apply row scales within a matmul: on any other
// device this function does nothing, and returns false.
bool try_scaled_matmul(const Operand& a, const Tensor& b, const Tensor& out, const Tensor& addend, double alpha);

// Allocates the GPU workspaces that the first matmul would otherwise allocate.
void reserve_matmul_workspace(at::Device device);
int64_t matmul_workspace_bytes();

// The arguments of one matmul.
struct MatmulCall {
  Tensor a;
  Tensor b;
  Tensor out;
  Tensor addend;
  double alpha = 1;
  Tensor row_scales;

  cublaslt::Matmul for_cublaslt() const;
  // Ignores the row scales. `a` and `b` may differ in type.
  void run_reference() const;
};

// Which of cuBLASLt's algorithms each matmul runs with.
//
// A micro-batch may have any number of tokens, and querying cuBLASLt takes longer than a small matmul. So matmuls whose
// token counts round up to the same power of two are one *kind*, and use the algorithms suggested for the largest of
// the kind. The choice then does not depend on what ran before.
//
// A configuration that has given a wrong result on this GPU is banned from every matmul. Other configurations of its
// family become suspect: they are checked last, and do not run until they pass.
struct MatmulAlgorithms {
  using Kind = std::array<int64_t, 21>;

  static MatmulAlgorithms& of_process();
  static Kind kind_of(const cublaslt::Matmul& matmul);

  // The algorithms for the matmul's kind, best first.
  std::vector<cublaslt::Algorithm>& candidates(const cublaslt::Matmul& matmul);
  // False, with nothing done, if no trusted algorithm suits.
  bool run(const cublaslt::Matmul& matmul, at::Device device);

  void ban(const cublaslt::Configuration& configuration);
  bool trusts(const cublaslt::Algorithm& algorithm) const;  // neither banned nor suspect

  std::map<Kind, std::vector<cublaslt::Algorithm>> by_kind;
  std::set<cublaslt::Configuration> banned;
  std::set<cublaslt::Configuration> passed;

 private:
  std::vector<cublaslt::Algorithm> suggestions(const cublaslt::Matmul& matmul) const;
};

// Within its scope, the first GPU matmul of each kind tries its algorithms on its real operands. Algorithms that
// disagree with the reference implementation are banned, and the fastest other one is kept. FP8's fast accumulation is
// enabled only this way. Tuning destroys an addend that is also the result, so the caller must discard the results.
class MatmulTuner {
 public:
  // Once `seconds` have passed, nothing more is timed, and the first algorithm that agrees is kept.
  explicit MatmulTuner(double seconds) : seconds_(seconds) {}

  void tune(const MatmulCall& call);
  const std::vector<CheckResult>& failures() const { return failures_; }

  static inline MatmulTuner* current = nullptr;

 private:
  ScopedValue<MatmulTuner*> as_current_{current, this};
  double seconds_;
  Stopwatch clock_;
  std::set<MatmulAlgorithms::Kind> tuned_;
  std::vector<CheckResult> failures_;
};

}  // namespace finetune::ops
