#pragma once

#include <string>
#include <vector>

#include "ops/operand.h"

namespace finetune::ops {

struct CheckResult {
  std::string name;
  double error;  // the largest difference, over the largest value; NaN if either side has one
  double tolerance;

  bool passed() const { return error <= tolerance; }
};

// Runs every kernel and its twin on awkward shapes. `device` is a GPU, or the CPU in a program that links the kernels'
// host build. `capability` is as in Gpu, and rules out the types that it lacks.
std::vector<CheckResult> check_kernels(at::Device device, int capability);

// Runs each attention method that such a GPU has against the plain one.
std::vector<CheckResult> check_attention(at::Device device, int capability);

}  // namespace finetune::ops
