#pragma once

#include <vector>

#include "ops/comparison.h"

// What `finetune doctor` checks. `capability` is as in Gpu, and rules out the types and methods that it lacks.
namespace finetune::ops {

// Runs every kernel on awkward shapes, and its twin on the CPU. On the CPU they are its own kernels, or
// under KernelsOnHost the GPU's.
std::vector<CheckResult> check_kernels(at::Device device, int capability);

// The same for sums as long as a real run's: over a pass's tokens, and over a vocabulary.
std::vector<CheckResult> check_long_sums(at::Device device, int capability);

// Runs each attention method that the device has against the twins, at real models' head sizes.
std::vector<CheckResult> check_attention(at::Device device, int capability);

}  // namespace finetune::ops
