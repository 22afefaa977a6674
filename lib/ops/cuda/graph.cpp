#include "ops/graph.h"

#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>

#include "ops/device.h"

namespace finetune::ops {

Graphs::Replay Graphs::record(const std::function<void()>& work) {
  // The allocator can give nothing back during a capture, and reuses a block only on the stream that first had it.
  static const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
  c10::cuda::device_synchronize();
  release_gpu_memory();
  const auto graph = std::make_shared<at::cuda::CUDAGraph>();
  {
    const c10::cuda::CUDAStreamGuard on_stream(stream);
    // Thread-local, since NCCL's watchdog polls its events meanwhile.
    graph->capture_begin(
        first_ ? std::static_pointer_cast<at::cuda::CUDAGraph>(first_)->pool() : c10::MempoolId_t{0, 0},
        cudaStreamCaptureModeThreadLocal);
    work();
    graph->capture_end();
  }
  if (!first_) first_ = graph;
  return [graph] { graph->replay(); };
}

}  // namespace finetune::ops
