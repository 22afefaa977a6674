#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

namespace simulated {

// A call of one of LibTorch's fused attention ops, forward or backward, with its tensors as CPU views.
struct AttentionCall {
  const c10::FunctionSchema& schema;
  const torch::jit::Stack& arguments;
  const torch::jit::Stack& results;
};

// "flash", "efficient" or "cudnn"; empty for any other op.
std::string attention_library(const std::string& op);

// Writes the results.
void compute(const AttentionCall& call);

}  // namespace simulated
