#pragma once

#include <optional>
#include <vector>

#include "ops/attention_methods.h"
#include "ops/comparison.h"

// Attention on a device, forward and backward, against the plain method's twins in float32 on the CPU.
namespace finetune::ops {

// One shape of attention, in one type, which several methods can be checked on.
class AttentionCheck {
 public:
  // The style's window says only whether to check one. All setups that are then given must have the same heads.
  AttentionCheck(at::ScalarType dtype, const AttentionStyle& style, at::Device device);

  // On ragged rows and prefix trees; or, if it has cuDNN, on the rows that cuDNN takes. A refusal by the library is
  // a failed result.
  std::vector<CheckResult> compare(const AttentionSetup& setup, double tolerance);
  // A forward and a backward pass, on enough tokens to keep a GPU busy. Nothing if cuDNN takes more memory than a plan
  // would give it: its workspace is the only one whose size cannot be read from sources.
  std::optional<double> seconds(const AttentionSetup& setup, bool equal_rows) const;

  // The most that either takes of a GPU, with any method.
  static int64_t bytes(AttentionSetup setup);

 private:
  struct Case {
    const char* name;
    std::vector<int64_t> lengths;
    std::vector<int64_t> parents;
    int64_t window;
    bool for_cudnn;
    std::vector<Tensor> expected;  // once computed
  };

  std::vector<Tensor> run(const Case& rows, const AttentionSetup& setup, at::Device device, at::ScalarType dtype) const;

  at::ScalarType dtype_;
  AttentionStyle style_;
  at::Device device_;
  std::vector<Case> cases_;
};

// "flash attention", say.
std::string describe(const AttentionSetup& setup);

}  // namespace finetune::ops
