#include "ops/device.h"

namespace finetune::ops {
namespace {

[[noreturn]] void no_gpu() { throw std::logic_error("a build without CUDA was asked to use a GPU"); }

}  // namespace

GpuSurvey survey_gpus() { return {{}, "this build has no CUDA; install the CUDA toolkit and build again"}; }
std::string describe_build() { return "CPU only"; }
kernels::Stream current_stream(at::Device /*device*/) { return nullptr; }
bool holds_gpu() { return false; }
std::string fatal_gpu_error() { return ""; }

std::string describe_gpu_software() { no_gpu(); }
void activate_gpu(at::Device /*device*/) { no_gpu(); }
void spin_gpu(double /*seconds*/) { no_gpu(); }
int64_t free_gpu_memory() { no_gpu(); }
int64_t peak_gpu_memory(at::Device /*device*/) { no_gpu(); }
void reset_gpu_memory(at::Device /*device*/) { no_gpu(); }
void release_gpu_memory() { no_gpu(); }
void limit_gpu_memory(at::Device /*device*/, int64_t /*bytes*/) { no_gpu(); }
bool gpu_memory_was_taken() { no_gpu(); }
Tensor pinned_bytes(int64_t /*count*/) { no_gpu(); }

// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
Graphs::Replay Graphs::record(const std::function<void()>& /*work*/) { no_gpu(); }

uint32_t cublaslt::alignment_of(const Matmul::Operand& /*matrix*/) { no_gpu(); }
std::vector<cublaslt::Algorithm> cublaslt::suggest(const Matmul& /*matmul*/, Query /*query*/) { no_gpu(); }
bool cublaslt::run(const Matmul& /*matmul*/, const Algorithm& /*algorithm*/, void* /*workspace*/,
                   kernels::Stream /*stream*/) {
  no_gpu();
}

}  // namespace finetune::ops
