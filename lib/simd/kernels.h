#pragma once

#include <c10/util/FunctionRef.h>

#include "kernels/cached_attention.h"
#include "kernels/convolution.h"
#include "kernels/cross_entropy.h"
#include "kernels/delta_rule.h"
#include "kernels/four_bit.h"
#include "kernels/gate.h"
#include "kernels/glu.h"
#include "kernels/grouped_matmul.h"
#include "kernels/lora_matmuls.h"
#include "kernels/norm.h"
#include "kernels/optimizer.h"
#include "kernels/rope.h"

namespace finetune::simd {

// The CPU's kernels and their threads. The source in isa/ is compiled for AVX-512, for AVX2 and for any processor.
// Kernels sum in float32, in an order that does not depend on the number of threads. No kernel takes FP8.

using kernels::DType;
using kernels::Matrix;

struct Factor {
  Matrix stored;
  bool transposed = false;
  kernels::DropoutMask mask;  // dropout on the stored rows; not supported for a transposed `b`
  // Only for a `b` in float32: 4-bit modules that stand for the top left corner of `stored`, which is then not read.
  const kernels::FourBitProjection* codes = nullptr;
  int64_t codes_width = 0;  // a multiple of the quantisation block. Each module has a multiple of 16 rows
};

// out = alpha * a b + addend, in any mix of types. `addend` is optional, and may be `out`; `a` and `b` may not.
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
  Matrix by_head;  // [keys, 2 * heads * head_size]: scratch for each query head's share of dk and dv
};

// A kernel with a namesake in kernels/ computes the same function.
struct Kernels {
  void (*matmul)(const Matmul&);
  void (*attend)(const Attention&);
  void (*attend_backward)(const Attention&, const AttentionGradients&);
  void (*attend_to_cache)(const Matrix& q, const kernels::CachedAttention&, const Matrix& out);
  void (*dequantise_four_bit)(const kernels::FourBitWeight&, float factor, const Matrix& out);
  void (*dequantise_eight_bit)(const int8_t* codes, const float* scales, const Matrix& out);
  // x's width must be a multiple of the quantisation block.
  void (*four_bit_projection)(const Matrix& x, const kernels::FourBitProjection&, const Matrix& u,
                              const Matrix& residual, const Matrix& y);
  void (*dequantise_packed)(const kernels::PackedWeight&, int64_t first_row, const Matrix& out);
  void (*packed_matmul)(const Matrix& x, const kernels::PackedWeight&, const Matrix& y);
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
  // to[to_rows[i]] = from[from_rows[i]], converting the type. A null index stands for i itself.
  void (*copy_rows)(const Matrix& from, const int64_t* from_rows, const Matrix& to, const int64_t* to_rows);
  void (*route)(const kernels::Routing&);
  void (*sort_slots)(const int32_t* choices, const kernels::ExpertSlots&);
  void (*sum_slots)(const Matrix& by_slot, float scale, const Matrix& residual, const Matrix& out);
  void (*weighted_glu)(kernels::ExpertGlu, const Matrix& gate_up, const float* weights, const Matrix& out);
  void (*weighted_glu_backward)(kernels::ExpertGlu, const Matrix& gate_up, const float* weights, const Matrix& values,
                                const Matrix& d_gate_up, float* d_weights);
  void (*grouped_matmul)(const kernels::GroupedMatmul&);
  void (*add_grouped_gradient)(const kernels::GroupedGradient&);
  void (*gate)(kernels::Gate, const Matrix& x, const Matrix& gates, const Matrix& out);
  void (*gate_backward)(kernels::Gate, const Matrix& dy, const Matrix& x, const Matrix& gates, const Matrix& dx,
                        const Matrix& d_gates);
  void (*convolve)(const kernels::Convolution&, const Matrix& x, const Matrix& out);
  void (*convolve_backward)(const kernels::Convolution&, const Matrix& dy, const Matrix& x, const Matrix& dx);
  void (*delta_rule)(const kernels::DeltaRule&, const kernels::DeltaChunks&, const Matrix& out);
  void (*delta_rule_backward)(const kernels::DeltaRule&, const kernels::DeltaChunks&, const Matrix& d_out,
                              const Matrix& d_states, const kernels::DeltaTokens& gradients);
  void (*advance_delta_rule)(const kernels::DeltaRule&, const kernels::DeltaSequence*, int64_t count, float* states,
                             const Matrix& out);
};

// The kernels for the widest instruction set that LibTorch would use, which ATEN_CPU_CAPABILITY can lower.
const Kernels& cpu();

// Whether the processor multiplies in bfloat16, with AMX or AVX-512.
bool has_bfloat16_matmul();
// The multiple to which multiply_bfloat16's sizes are best padded: AMX's tile, or else much less.
int64_t bfloat16_multiple();

// c (+)= a b, by oneDNN's microkernel, which is compiled for each new shape. `b` is [depth / 2, columns, 2].
void multiply_bfloat16(int64_t rows, int64_t columns, int64_t depth, const void* a, int64_t a_stride, const void* b,
                       float* c, int64_t bc_stride, bool adds);

// The kernels run on their own pool, with as many threads as LibTorch had at the pool's first use. OpenMP makes each
// region wait, spinning, for all its threads, which is very slow on a busy machine. Here the first free thread takes
// the next task, so a descheduled thread delays only its own task, and an idle thread soon sleeps.
int thread_count();

// Calls task(0) to task(count - 1), and rethrows the first exception. Not reentrant: one thread at a time may call it.
void parallel(int64_t count, c10::function_ref<void(int64_t)> task);

// Uninitialised memory owned by the calling thread. The three kinds can be in use at once: a matmul's, that of the task
// calling the matmul, and one that the thread starting the tasks shares with them.
enum class Workspace { OfMatmul, OfTask, Shared };
float* workspace(Workspace which, int64_t count);

// Within its scope, LibTorch's own ops run on one thread, so that no OpenMP thread spins against the kernels' threads.
class SerialLibTorch {
 public:
  SerialLibTorch();
  SerialLibTorch(const SerialLibTorch&) = delete;
  SerialLibTorch& operator=(const SerialLibTorch&) = delete;
  ~SerialLibTorch();

 private:
  int before_;
};

}  // namespace finetune::simd
