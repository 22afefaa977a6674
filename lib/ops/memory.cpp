#include "ops/memory.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>
#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <memory>

#include "base/error.h"
#include "base/strings.h"
#include "ops/device.h"

namespace finetune::ops {
namespace {

std::atomic<int64_t> cpu_bytes = 0;
std::atomic<int64_t> peak_cpu_bytes = 0;

// A matmul walks down columns, and with small pages each step would be a miss in the TLB.
void prefer_huge_pages(void* data, size_t count) {
  constexpr size_t kHugePage = 2 << 20;
  if (std::align(kHugePage, kHugePage, data, count) != nullptr)
    madvise(data, count / kHugePage * kHugePage, MADV_HUGEPAGE);
}

class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t count) override {
    void* data = nullptr;
    if (posix_memalign(&data, 64, count) != 0) {
      throw MachineError("out of host memory, asking for {}. Free some, or lower trainer.memory_limit.",
                         format_bytes(static_cast<int64_t>(count)));
    }
    prefer_huge_pages(data, count);
    const int64_t held = cpu_bytes += static_cast<int64_t>(malloc_usable_size(data));
    for (int64_t peak = peak_cpu_bytes; held > peak && !peak_cpu_bytes.compare_exchange_weak(peak, held);) {
    }
    return {data, data, release, at::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t count) const override { default_copy_data(to, from, count); }

 private:
  static void release(void* data) {
    cpu_bytes -= static_cast<int64_t>(malloc_usable_size(data));
    std::free(data);
  }
};

}  // namespace

Arena::Arena() : Arena(at::kMeta, 0) {}

Arena::Arena(at::Device device, int64_t bytes)
    : bytes_(at::empty({device.is_meta() ? int64_t{1} << 56 : bytes}, at::device(device).dtype(at::kByte))) {}

Tensor Arena::take(at::IntArrayRef shape, at::ScalarType dtype) {
  const int64_t count = c10::multiply_integers(shape) * static_cast<int64_t>(c10::elementSize(dtype));
  const int64_t first = used_;
  used_ += round_up(count, kAlignment);
  peak_ = std::max(peak_, used_);
  ensure(used_ <= bytes_.numel(), "a pass stays within the memory that its dry run took");
  const auto element = static_cast<int64_t>(c10::elementSize(dtype));
  ensure(bytes_.storage_offset() % element == 0, "an arena is aligned");
  return view_of(bytes_, c10::scalarTypeToTypeMeta(dtype), shape, c10::contiguous_strides(shape),
                 (bytes_.storage_offset() + first) / element);
}

Tensor host_bytes(at::Device device, int64_t count) {
  return device.is_cuda() ? pinned_bytes(count) : at::empty({count}, at::device(device).dtype(at::kByte));
}

Tensor upload(std::span<const int64_t> values, at::Device device, at::ScalarType dtype) {
  const Tensor host = at::empty({std::ssize(values)}, at::dtype(dtype).pinned_memory(device.is_cuda()));
  if (dtype == at::kLong) {
    std::ranges::copy(values, host.data_ptr<int64_t>());
  } else {
    std::ranges::copy(values, host.data_ptr<int32_t>());
  }
  return host.to(device, /*non_blocking=*/true);
}

void count_cpu_tensors() {
  static CountingAllocator allocator;
  c10::SetCPUAllocator(&allocator, /*priority=*/1);
}

void reset_peak_memory(at::Device device) {
  peak_cpu_bytes = cpu_bytes.load();
  if (device.is_cuda()) reset_gpu_memory(device);
}

int64_t peak_memory(at::Device device) { return device.is_cuda() ? peak_gpu_memory(device) : peak_cpu_bytes.load(); }

}  // namespace finetune::ops
