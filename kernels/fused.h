#pragma once

#include "kernels/norm.h"
#include "kernels/random.h"
#include "kernels/rope.h"

// The kernels between a layer's matmuls, fused with LoRA's work on either side. Each kernel adds LoRA's term to the
// previous matmul's result while reading, and multiplies its output by the next adapter while writing.
//
// Matrices have a 16-bit type, and aligned rows whose lengths are multiples of 8. LoRA ranks are multiples of 4, and a
// LoRA factor spans fewer than 2^32 elements.
namespace finetune::kernels {

constexpr int kGroupRanks = 16;

// Up to 16 ranks of one module.
struct RankGroup {
  int first_lora_rank;
  int lora_ranks;
};

// One of LoRA's two factors, as place_lora lays it out: a is [ranks, columns], and b is [columns, ranks].
struct LoraFactor {
  struct Group : RankGroup {
    DropoutMask mask;  // a only: over its columns
    int first_column;  // b only: the module's diagonal block; b is zero elsewhere
    int end_column;
  };
  static constexpr int kMostGroups = 4;

  Matrix values;
  Group groups[kMostGroups];
  int count;
};

// A matmul's result that stands for values * row_scales + left right. `right` is b' in a forward kernel, and a, with
// the dropout mask, in a backward kernel.
struct Unfinished {
  Matrix values;
  const float* row_scales;  // optional
  Matrix left;              // [tokens, ranks]
  LoraFactor right;         // may have no groups
  Matrix finished;          // optional: `values` again, for the kernels that write the value back
};

// A kernel's output, and product = values right. `right` is a', with the dropout mask, in a forward kernel, and b in a
// backward kernel.
struct FusedResult {
  Matrix values;
  Fp8Rows fp8;
  LoraFactor right;  // may have no groups
  Matrix product;    // [tokens, ranks]. Ranks outside every group become zero
};

// These kernels otherwise match norm.h and rope.h. A norm has a single group, and RoPE rotates whole heads.
namespace fused {

// Finishes `in` in place, and adds the optional residual, with one rounding.
void finish(const Unfinished& in, bool backward, const Matrix& residual, Stream stream);

void add_rms_norm(const Matrix& x, const Unfinished& branch, const Norm& norm, const Matrix& sum,
                  const FusedResult& out, Stream stream);
// Writes dy back, and adds to dx.
void rms_norm_backward(const Unfinished& dy, const Matrix& x, const Norm& norm, const FusedResult& dx, Stream stream);

// `out` may be `qkv`.
void rope(const Unfinished& qkv, const Rotation& rotation, const Matrix& out, Stream stream);
// Concatenates the three gradients while applying the inverse rotation. The gradients may be views of d_qkv.
void rope_backward(const Matrix& dq, const Matrix& dk, const Matrix& dv, const Rotation& rotation,
                   const FusedResult& d_qkv, Stream stream);

}  // namespace fused
}  // namespace finetune::kernels
