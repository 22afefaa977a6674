#pragma once

#include "ops/attention.h"
#include "ops/dispatch.h"

// The checks of `finetune doctor` and of the self-check. `capability` is as in Gpu, and limits the types and methods.
namespace finetune::ops {

// Runs every kernel on awkward shapes, and compares the results with the reference implementation's on the CPU. For a
// CPU `device`, the kernels are the CPU's own, or under KernelsOnHost the GPU's.
std::vector<CheckResult> check_kernels(at::Device device, int capability);

// As check_kernels, for sums as long as a real run's: over a micro-batch's tokens, and over a vocabulary.
std::vector<CheckResult> check_long_sums(at::Device device, int capability);

// Compares each of the device's attention methods with the reference implementation, at real models' head sizes.
std::vector<CheckResult> check_attention(at::Device device, int capability);

// Compares attention methods, forward and backward, with the plain method's reference in float32 on the CPU.
class AttentionCheck {
 public:
  // style.window only says whether to check a window. All setups given to one object must have the same heads.
  AttentionCheck(at::ScalarType dtype, const AttentionStyle& style, at::Device device);

  // Checks ragged rows and prefix trees, or with setup.cudnn the rows that cuDNN takes. A library's refusal fails.
  std::vector<CheckResult> compare(const AttentionSetup& setup, double tolerance);
  // Times a forward and a backward pass on enough tokens to keep a GPU busy. Empty if cuDNN takes more memory than a
  // plan allows: cuDNN's is the only workspace whose size cannot be read from source code.
  std::optional<double> seconds(const AttentionSetup& setup, bool equal_rows) const;

  // A bound on the GPU memory that `compare` or `seconds` takes, with any method.
  static int64_t bytes(AttentionSetup setup);

 private:
  struct Case {
    const char* name;
    std::vector<int64_t> lengths;
    std::vector<int64_t> parents;
    int64_t window = 0;
    bool for_cudnn = false;
    std::vector<Tensor> expected;  // once computed
  };

  std::vector<Tensor> run(const Case& rows, const AttentionSetup& setup, at::Device device, at::ScalarType dtype) const;

  at::ScalarType dtype_;
  AttentionStyle style_;
  at::Device device_;
  std::vector<Case> cases_ = {{"ragged rows", {150, 70, 33, 2, 1}},
                              {"a shared prefix", {37, 140, 125, 2}, {-1, 0, 0, 0}},
                              {"a prefix tree", {70, 9, 5, 33, 20, 1, 3, 2, 40, 1}, {-1, -1, -1, 0, 0, 2, 2, 3, 3, 7}},
                              {"equal rows", {256, 256}, {}, 0, true},
                              {"one padded row", {300}, {}, 0, true}};
};

// For example, "flash attention".
std::string describe(const AttentionSetup& setup);

}  // namespace finetune::ops
