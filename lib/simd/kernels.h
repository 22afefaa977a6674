#pragma once

#include "kernels/cached_attention.h"
#include "kernels/cross_entropy.h"
#include "kernels/four_bit.h"
#include "kernels/glu.h"
#include "kernels/lora_matmuls.h"
#include "kernels/norm.h"
#include "kernels/optimizer.h"
#include "kernels/rope.h"

// The CPU's kernels. isa/ has one source for them, which is compiled for AVX-512, for AVX2 and for any processor.
// They sum in float32, in an order that does not depend on the number of threads. None takes FP8.
namespace finetune::simd {

using kernels::DType;
using kernels::Matrix;

struct Factor {
  Matrix stored;
  bool transposed = false;
  kernels::DropoutMask mask;  // on the stored rows, if it has a probability. Not for a transposed `b`

  int64_t rows() const { return transposed ? stored.columns : stored.rows; }
  int64_t columns() const { return transposed ? stored.rows : stored.columns; }
};

// out = alpha * a b + addend, in any mix of types. `addend` is optional, and may be `out`.
struct Matmul {
  Factor a;
  Factor b;
  Matrix out;
  Matrix addend;
  float alpha = 1;
};

// Rows of queries, each with its own keys. Matrices are [tokens, heads * head_size].
struct Attention {
  Matrix q;
  Matrix k;
  Matrix v;
  Matrix out;
  float* log_sum;  // [queries, heads]
  int64_t rows;
  const int32_t* query_offsets;  // [rows + 1]
  const int32_t* key_offsets;
  const int64_t* spans;  // [queries, 2]: the first key and the last
  int64_t head_size;
  int64_t window;  // counted back from the last key; 0 for none
  float scale;
  float soft_cap;  // 0 for none
};

// All but `d_out` are float32.
struct AttentionGradients {
  Matrix d_out;
  Matrix dq;
  Matrix dk;
  Matrix dv;
  Matrix by_head;  // [keys, 2 * heads * head_size]: room for each query head's share of dk and dv
};

// Those that have a namesake in kernels/ do the same.
struct Kernels {
  void (*matmul)(const Matmul&);
  void (*attend)(const Attention&);
  void (*attend_backward)(const Attention&, const AttentionGradients&);
  void (*attend_to_cache)(const Matrix& q, const kernels::CachedAttention&, const Matrix& out);
  void (*expand_four_bit)(const kernels::FourBitWeight&, float factor, const Matrix& out);
  void (*expand_eight_bit)(const int8_t* codes, const float* scales, const Matrix& out);
  // For rows of whole blocks.
  void (*four_bit_matmul)(const Matrix& x, const kernels::FourBitWeight&, const Matrix& y);
  void (*place_lora)(const kernels::LoraModules&, const Matrix& a, const Matrix& b);
  void (*add_lora)(const kernels::LoraSum&, const Matrix& y);
  void (*add_rms_norm)(const Matrix& x, const Matrix& branch, const kernels::Norm&, const Matrix& sum,
                       const Matrix& out);
  void (*rms_norm_backward)(const Matrix& dy, const Matrix& x, const kernels::Norm&, bool accumulate, const Matrix& dx);
  void (*rope)(const Matrix& qkv, const kernels::Rotation&);
  void (*glu)(kernels::Activation, const Matrix& gate_up, const Matrix& out);
  void (*glu_backward)(kernels::Activation, const Matrix& dy, const Matrix& gate_up, const Matrix& d_gate_up,
                       const Matrix& out);
  void (*cross_entropy)(const Matrix& logits, const kernels::CrossEntropy&, float* losses);
  void (*optimize)(const kernels::OptimizerBuffers&, const kernels::OptimizerStep&, float* norm);
  // to[to_rows[i]] = from[from_rows[i]], converted. Without one of the indices, that side's row is i.
  void (*copy_rows)(const Matrix& from, const int64_t* from_rows, const Matrix& to, const int64_t* to_rows);
};

// For the widest instructions that LibTorch would use, which ATEN_CPU_CAPABILITY can lower.
const Kernels& cpu();

// Whether the processor multiplies in bfloat16, with AMX or AVX-512.
bool has_bfloat16_matmul();

// By oneDNN's microkernel, which is compiled for each new shape: c (+)= a b. `b` is [depth / 2, columns, 2].
struct Bfloat16Tile {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  const void* a;
  int64_t a_stride;
  const void* b;
  float* c;
  int64_t stride;  // of b and c
  bool adds;
};
void multiply_tile(const Bfloat16Tile& tile);

}  // namespace finetune::simd
