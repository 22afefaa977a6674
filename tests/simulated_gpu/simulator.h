#pragma once

#include <cuda_runtime_api.h>
#include <library_types.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "host_kernels.h"

// A GPU for machines that have none. This library is preloaded into the unmodified CUDA build, and takes the place of
// the CUDA runtime and driver, NVML, cuBLAS, cuDNN and NCCL. LibTorch's dispatch, argument checks, allocator and
// ProcessGroupNCCL are the real ones. docs/simulated-gpu.md has the settings, and what it cannot show.
//
// LibTorch calls in before this library's static objects are made and after they are gone, so all state is made on
// first use and never freed.
namespace simulated {

struct Card {
  const char* key;
  const char* name;
  int capability;
  int multiprocessors;
  int threads_per_multiprocessor;
  size_t shared_bytes;  // the most that one block can ask for
  size_t memory_mib;
};

// Which streams run as late as their waits allow, while the others run as early. A missing wait shows in one of them.
enum class Order { SideLate, MainLate };

struct Settings {
  Card card;
  std::vector<int> cards;  // the machine's own number for each that this process sees
  bool computes;           // else memory and launches are only counted, and results are zeros
  Order order;
  std::vector<std::string> faults;
  int driver;
  cudaComputeMode mode;
  bool mps;
  int64_t nccl_bytes;  // that each kind of transfer takes on its first use
  int64_t host_bytes;  // what the machine seems to have free; 0 for the truth
  std::string folder;  // for the log, and for NCCL's messages
};

const Settings& settings();
bool has_fault(const std::string& name);

// NCCL's watchdog is a second thread.
std::unique_lock<std::recursive_mutex> lock();

// Adds to a named total. An event in the log has all totals so far.
void count(const std::string& name, int64_t amount = 1);
int64_t counted(const std::string& name);
void log_event(const std::string& event);

// Sets the error that cudaGetLastError gives, and returns it.
cudaError_t fail(cudaError_t error, const std::string& why = "");
// Makes this process's context on the thread's card, unless it has one or the card's compute mode forbids it.
cudaError_t open_context();
// After an illegal access, every call fails until the process ends.
void kill_context();
cudaError_t context_status();

// Whether the bytes lie within one allocation of pinned host memory.
bool is_pinned(const void* data, size_t bytes = 1);
// Device memory that a library takes for itself, unseen by LibTorch's allocator.
bool take_library_memory(int64_t bytes);

// Work on a stream. It gives false while it waits for another process, and is then tried again.
using Job = std::function<bool()>;
void enqueue(cudaStream_t stream, Job job);
// One launch, which takes that long by the clock of events. Its work runs only if the simulator computes.
void launch(cudaStream_t stream, std::function<void()> work, double microseconds = 5);
// Keeps the stream busy. What lies between the next two events is then a timed sample, which is not computed: nothing
// reads its results.
void spin(cudaStream_t stream, double microseconds);
// Of a launch. Those of a graph count at each replay.
void count_matrix_bytes(cudaStream_t stream, int64_t bytes);
// The host waits, without counting that as a wait of the program's.
void finish(cudaStream_t stream);
void finish_all();
// Fails if a graph is being captured, which forbids that call.
cudaError_t refuse_in_capture(const char* call);

// out = alpha * op(a) op(b) + beta * c, for column-major matrices, as cuBLASLt has them.
struct Layout {
  cudaDataType type;
  int32_t batch;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int64_t batch_stride;
};
struct Gemm {
  struct Operand {
    Layout layout;
    const void* data;
  } a, b, c, out;
  bool transpose_a;
  bool transpose_b;
  float alpha;
  float beta;
  const float* a_scales;  // null, or one for each row of `out`
  const float* b_scales;  // and one for each column
  int64_t depth;          // how many terms of each sum are added
  bool tf32;
  bool fast_accumulation;
};
void compute(const Gemm& gemm);

// Whether a float32 matmul rounds its factors to TF32, if its caller does or does not ask for that. It is counted.
bool rounds_to_tf32(bool asked);
// Whether cuBLAS has done so for LibTorch since the last call.
bool take_tf32_use();

// What the next cuDNN plan asks for.
void set_cudnn_workspace(int64_t bytes);

}  // namespace simulated
