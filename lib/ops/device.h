#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/types.h"
#include "ops/tensors.h"

namespace finetune::ops {

// The functions that need CUDA's libraries. cuda/ implements them, and cpu/ has the stand-ins of a build without CUDA.

struct Gpu {
  int index;  // among those that CUDA_VISIBLE_DEVICES leaves
  std::string name;
  int capability;  // 75 for sm_75
  int64_t memory;
  bool exclusive;  // only one process at a time can open the GPU
};

struct GpuSurvey {
  std::vector<Gpu> gpus;
  std::string problem;  // why there are none, with the fix
};

// Makes no CUDA context.
GpuSurvey survey_gpus();
// "CUDA 13.0, NCCL 2.28.9", or that the build has neither.
std::string describe_build();

// Makes the GPU this thread's current device, and turns TF32 off whatever the environment says.
void activate_gpu(at::Device device);
// Whether this process has called activate_gpu, and so holds a CUDA context until it exits.
bool holds_gpu();
kernels::Stream current_stream(at::Device device);
// Keeps the current stream busy for about that long.
void spin_gpu(double seconds);

// The versions of the driver and the loaded libraries. A stored self-check holds only for these versions.
std::string describe_gpu_software();
// After a fault that CUDA cannot recover from, the fault's description. Otherwise empty.
std::string fatal_gpu_error();

int64_t free_gpu_memory();
int64_t peak_gpu_memory(at::Device device);
// Gives back unused blocks, lifts the limit and forgets the peak.
void reset_gpu_memory(at::Device device);
// Gives back the allocator's unused blocks.
void release_gpu_memory();
// At the limit, the allocator releases unused blocks or fails.
void limit_gpu_memory(at::Device device, int64_t bytes);
// Whether the GPU can no longer give all that the limit allows, since something else has taken memory.
bool gpu_memory_was_taken();

// Page-locked host bytes, which a GPU copies while it computes. LibTorch would round the size up to a power of two.
Tensor pinned_bytes(int64_t count);

// CUDA graphs. Every replay has the same addresses and arguments, so values that change between replays must be read
// from fixed device memory or pinned host memory.
class Graphs {
 public:
  using Replay = std::function<void()>;  // on the current stream

  // Records `work` without running it. The work must have run before, and must not make the host wait. Graphs recorded
  // by the same object share the memory of their temporaries, and so must not run concurrently.
  Replay record(const std::function<void()>& work);

 private:
  std::shared_ptr<void> first_;  // the graph that owns that memory
};

// cuBLASLt on raw memory.
namespace cublaslt {

constexpr int64_t kWorkspaceBytes = 32 << 20;

// out = alpha * op(a) op(b) + addend, summed in float32, for each of `batch` sets of matrices.
struct Matmul {
  struct Operand : kernels::Matrix {
    int64_t batch_stride = 0;
  };

  Operand a;
  bool transpose_a;
  Operand b;
  bool transpose_b;
  Operand addend;  // optional, and may be `out`
  Operand out;
  int64_t batch;
  float alpha;
  // Both or neither, for FP8: a factor for each row of `out`, and one for each column.
  const float* row_scales;
  const float* column_scales;
};

// Identifies a kernel: the id of its family, and then its tile, stages, split-K and so on.
struct Configuration {
  int family;
  std::array<int, 8> settings;

  auto operator<=>(const Configuration&) const = default;
};

struct Algorithm {
  Configuration configuration;
  std::array<uint64_t, 8> data;  // valid for one version of the library, on one kind of card
  bool fast_accumulation;
};

struct Query {
  bool workspace = true;  // without a workspace, cuBLASLt cannot use split-K
  // For FP8: sums stay in the tensor cores, which keep fewer bits than float32 has.
  bool fast_accumulation = false;
};

// In bytes, up to 16.
uint32_t alignment_of(const Matmul::Operand& matrix);

// cuBLASLt's best few algorithms in its own order, except known faulty ones. Empty if the GPU cannot do the matmul.
std::vector<Algorithm> suggest(const Matmul& matmul, Query query);

// False, with nothing done, if the algorithm does not suit this matmul.
bool run(const Matmul& matmul, const Algorithm& algorithm, void* workspace, kernels::Stream stream);

}  // namespace cublaslt
}  // namespace finetune::ops
