#pragma once

#include "base/stopwatch.h"
#include "ops/comparison.h"
#include "ops/matmul.h"
#include "ops/matmul_algorithms.h"

namespace finetune::ops {

// While one lives, each kind of matmul on a GPU first tries its algorithms, on the very matrices that it was given.
// Those that disagree with the twin are banned; of the rest, the fastest is kept. An addend that is also the result
// is lost, so the results of such work are worthless.
class MatmulTuner {
 public:
  // After `seconds`, or at once if that is 0, the first algorithm that agrees is kept and none is timed.
  explicit MatmulTuner(double seconds);
  MatmulTuner(const MatmulTuner&) = delete;
  MatmulTuner& operator=(const MatmulTuner&) = delete;
  ~MatmulTuner();

  static MatmulTuner* current();  // or null

  void tune(const MatmulCall& call);

  const std::vector<CheckResult>& failures() const { return failures_; }

 private:
  double seconds_;
  Stopwatch clock_;
  std::set<MatmulAlgorithms::Kind> tuned_;
  std::vector<CheckResult> failures_;
};

}  // namespace finetune::ops
