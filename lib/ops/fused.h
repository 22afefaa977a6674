#pragma once

#include <map>
#include <set>
#include <string>

#include "ops/lora.h"
#include "ops/rowwise.h"

// The ops between a layer's matmuls, fused with LoRA's work on either side. Each op finishes the previous matmul's
// result, applies the unfused op of the same name, and multiplies the output by the next adapter. A GPU does all three
// in one kernel where that is faster. Otherwise the three separate ops run, which are also the reference.
namespace finetune::ops::fused {

enum class Policy { AsChosen, Always, Never, Measure };

// Which fused kernels this process uses. A fused kernel may be slower, so the self-check times each kernel.
struct Choices {
  static Choices& of_process();

  Policy policy = Policy::AsChosen;
  std::map<std::string, bool> faster;  // whether fusing is faster, by op and shape. If unmeasured, the tokens decide
  std::set<std::string> banned;        // ops whose kernel has disagreed with its reference
};

// Sets the process's policy within its scope.
struct WithPolicy : ScopedValue<Policy> {
  explicit WithPolicy(Policy policy) : ScopedValue(Choices::of_process().policy, policy) {}
};

// As ops::finish.
void finish(const Unfinished& result, const Tensor& residual = {});

// `branch` here, and `dy` in glu_backward, hold unspecified values afterwards. Other inputs are finished in place.
void add_rms_norm(const Tensor& x, const Unfinished& branch, const Norm& norm, const Tensor& sum, const Operand& out,
                  const LoraProduct& next);
// Adds to dx.
void rms_norm_backward(const Unfinished& dy, const Tensor& x, const Norm& norm, const Operand& dx,
                       const LoraProduct& next);

// The kernels of the next two need `scratch`. If that is null, the separate ops run.
void glu(Activation activation, const Unfinished& gate_up, const Operand& out, const LoraProduct& next, Arena* scratch);

// The gradients that are made from the MLP's widest matrices, which glu_backward also adds.
struct GluGradients {
  AGradient down;
  BGradient gate_up;
  Tensor activated;  // glu's result, or else space for it, which may be dy's. Only the separate ops fill that space
  bool was_kept = false;
};
void glu_backward(Activation activation, const Unfinished& dy, const Tensor& gate_up, const Operand& d_gate_up,
                  const LoraProduct& next, const GluGradients& gradients, Arena* scratch);

void rope(const Unfinished& qkv, const Angles& angles, int64_t heads, int64_t head_size);
// dq, dk and dv are [tokens, heads, head size]. They are copied into d_qkv unless they are already views of d_qkv.
void rope_backward(const Tensor& dq, const Tensor& dk, const Tensor& dv, const Angles& angles, const Operand& d_qkv,
                   const LoraProduct& next);

}  // namespace finetune::ops::fused
