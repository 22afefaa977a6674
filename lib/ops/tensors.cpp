#include "ops/tensors.h"

#include <ATen/ops/index_select.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mul.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>
#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <memory>

#include "base/strings.h"
#include "kernels/cast.h"
#include "ops/device.h"
#include "ops/dispatch.h"
#include "ops/streams.h"

namespace finetune::ops {
namespace {

constexpr size_t kHugePage = 2 << 20;

std::atomic<int64_t> cpu_bytes = 0;
std::atomic<int64_t> peak_cpu_bytes = 0;

class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t count) override {
    void* data = nullptr;
    if (posix_memalign(&data, 64, count) != 0) {
      throw MachineError("out of host memory, asking for {}. Free some, or lower trainer.memory_limit.",
                         format_bytes(static_cast<int64_t>(count)));
    }
    // A matmul reads down columns, so with small pages each row would be a TLB miss.
    if (void* start = data; std::align(kHugePage, kHugePage, start, count) != nullptr)
      madvise(start, count / kHugePage * kHugePage, MADV_HUGEPAGE);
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

// Returns false if the CPU's copy_rows kernel cannot take these tensors. Either index may be undefined.
bool try_copy_rows(const Tensor& from, const Tensor& from_rows, const Tensor& to, const Tensor& to_rows) {
  const auto suits = [](const Tensor& x) {
    const at::ScalarType dtype = x.scalar_type();
    return runs_cpu_kernels(x.device()) && x.dim() == 2 && x.stride(1) == 1 &&
           (dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf);
  };
  if (!suits(from) || !suits(to) || from.size(1) != to.size(1)) return false;
  for (const auto& [rows, indexed, other] : {std::tie(from_rows, from, to), std::tie(to_rows, to, from)}) {
    if (!rows.defined()) continue;
    const auto in_range = [count = indexed.size(0)](int64_t row) { return row >= 0 && row < count; };
    ensure(rows.numel() == other.size(0) &&
               std::all_of(pointer<int64_t>(rows), pointer<int64_t>(rows) + rows.numel(), in_range),
           "each row has an index, which is in range");
  }
  simd::cpu().copy_rows(matrix(from), pointer<int64_t>(from_rows), matrix(to), pointer<int64_t>(to_rows));
  return true;
}

}  // namespace

Arena::Arena(at::Device device, int64_t bytes)
    : bytes_(at::empty({device.is_meta() ? int64_t{1} << 56 : bytes}, at::device(device).dtype(at::kByte))) {}

Tensor Arena::take(at::IntArrayRef shape, at::ScalarType dtype) {
  const auto element = static_cast<int64_t>(c10::elementSize(dtype));
  const int64_t first = std::exchange(used_, used_ + round_up(c10::multiply_integers(shape) * element, kAlignment));
  peak_ = std::max(peak_, used_);
  ensure(used_ <= bytes_.numel(), "a micro-batch stays within the memory that its dry run took");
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

void copy(const Tensor& from, const Tensor& to) {
  const ProfiledOp profiled("copying");
  if (to.is_meta() || from.is_meta() || (from.sizes() == to.sizes() && try_copy_rows(from, {}, to, {}))) return;
  to.copy_(from, /*non_blocking=*/true);
}

void clear(const Tensor& tensor) {
  const ProfiledOp profiled("clearing");
  if (!tensor.is_meta()) tensor.zero_();
}

void add(const Tensor& addend, const Tensor& to) {
  const ProfiledOp profiled("adding");
  if (!to.is_meta()) to.add_(addend);
}

void scale(const Tensor& tensor, double factor) {
  if (tensor.is_meta() || factor == 1) return;
  const ProfiledOp profiled("scaling");
  tensor.mul_(factor);
}

void scale_rows(const Tensor& tensor, const Tensor& factors) {
  if (tensor.is_meta() || !factors.defined()) return;
  const ProfiledOp profiled("scaling rows");
  tensor.mul_(factors.to(at::kFloat).unsqueeze(1));
}

void gather_rows(const Tensor& from, const Tensor& index, const Tensor& to) {
  const ProfiledOp profiled("gathering rows");
  if (to.is_meta() || try_copy_rows(from, index, to, {})) return;
  if (Tensor out = to; out.is_cuda()) {
    at::index_select_out(out, from, 0, index);
  } else if (to.dim() == 1) {
    copy(from.index_select(0, index), to);
  } else {  // on a CPU, index_select would first copy the whole of a strided source
    for (int64_t row = 0; row < to.size(0); ++row) to[row].copy_(from[pointer<int64_t>(index)[row]]);
  }
}

void gather_columns(const Tensor& from, const Tensor& index, const Tensor& to) {
  const ProfiledOp profiled("gathering columns");
  if (Tensor out = to; !out.is_meta()) at::index_select_out(out, from, 1, index);
}

void scatter_rows(const Tensor& from, const Tensor& index, const Tensor& to) {
  const ProfiledOp profiled("scattering rows");
  if (!to.is_meta() && !try_copy_rows(from, {}, to, index)) to.index_copy_(0, index, from);
}

void scatter_add_rows(const Tensor& from, const Tensor& index, const Tensor& to) {
  const ProfiledOp profiled("adding to rows");
  if (!to.is_meta()) to.index_add_(0, index, from);
}

void add_to_rows(const Tensor& from, const Tensor& index, double factor, const Tensor& scratch, const Tensor& to) {
  const ProfiledOp profiled("adding to rows");
  if (!to.is_meta()) to.index_add_(0, index, scratch.copy_(from), factor);
}

void cast_to_fp8(const Operand& operand) {
  if (!operand.fp8.defined()) return;
  dispatch_rows("the cast to FP8", operand, bind_kernel(kernels::cast_to_fp8, operand.values, operand), {}, {});
}

void measure_gains(const Tensor& weight, const Tensor& magnitudes, const Tensor& norms, const Tensor& gains) {
  const ProfiledOp profiled("DoRA's gains");
  if (weight.is_meta()) return;
  norms.copy_(at::linalg_vector_norm(weight, 2, 1, /*keepdim=*/false, at::kFloat)).clamp_min_(1e-30);
  gains.copy_(magnitudes).div_(norms).sub_(1);
}

void scale_columns(const Tensor& x, const Tensor& factors, const Tensor& out) {
  const ProfiledOp profiled("scaling columns");
  if (Tensor result = out; !out.is_meta()) at::mul_out(result, x, factors);
}

void add_column_dots(const Tensor& a, const Tensor& b, const Tensor& divisors, const Tensor& sums) {
  const ProfiledOp profiled("DoRA's gradient");
  if (!a.is_meta()) sums.addcdiv_(a.mul_(b).sum(0, /*keepdim=*/false, at::kFloat), divisors);
}

}  // namespace finetune::ops
