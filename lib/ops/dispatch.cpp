#include "ops/dispatch.h"

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/full_like.h>

#include "base/error.h"
#include "ops/device.h"

namespace finetune::ops {
namespace {

bool kernels_on_host = false;

int64_t twin_block_rows(int64_t columns) {
  constexpr int64_t kElementsPerThread = 64 << 10;
  return std::max<int64_t>(1, kElementsPerThread * at::get_num_threads() / std::max<int64_t>(columns, 1));
}

kernels::DType kernel_type(at::ScalarType dtype) {
  if (dtype == at::kHalf) return kernels::DType::Float16;
  if (dtype == at::kBFloat16) return kernels::DType::BFloat16;
  if (dtype == at::kFloat8_e4m3fn) return kernels::DType::Fp8;
  ensure(dtype == at::kFloat, "a kernel's matrix holds floating-point numbers");
  return kernels::DType::Float32;
}

void cast_twin(const Tensor& values, const Tensor& fp8, const Tensor& scales) {
  const Tensor largest = values.abs().amax(1).to(at::kFloat).clamp_min(1e-30);
  scales.copy_(largest / kernels::kLargestFp8);
  fp8.copy_(values * at::full_like(largest, kernels::kLargestFp8).div_(largest).unsqueeze(1));
}

}  // namespace

KernelsOnHost::KernelsOnHost() { kernels_on_host = true; }

KernelsOnHost::~KernelsOnHost() { kernels_on_host = false; }

void dispatch(const Tensor& on, const Kernel& kernel, const std::function<void()>& twin) {
  if (on.is_meta()) return;
  if (on.is_cuda() || kernels_on_host) {
    kernel(current_stream(on.device()));
  } else {
    twin();
  }
}

void dispatch_rows(const Operand& out, const Kernel& kernel, const std::function<void(RowRange)>& twin) {
  dispatch(out.values, kernel, [&] {
    for_chunks(out.values.size(0), twin_block_rows(out.values.size(1)), [&](RowRange rows) {
      twin(rows);
      if (out.fp8.defined()) cast_twin(rows(out.values), rows(out.fp8), rows(out.scales));
    });
  });
}

int64_t twin_workspace_bytes(int64_t rows, int64_t columns) {
  constexpr int64_t kTemporaries = 7;
  return kTemporaries * std::min(rows, twin_block_rows(columns)) * columns * 4;
}

kernels::Matrix matrix(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  ensure(tensor.dim() == 2 && (tensor.stride(1) == 1 || tensor.size(1) == 1), "a kernel's matrix is row-major");
  return {tensor.data_ptr(), kernel_type(tensor.scalar_type()), tensor.size(0), tensor.size(1),
          std::max(tensor.stride(0), tensor.size(1))};
}

kernels::Fp8Rows fp8_rows(const Operand& operand) {
  if (!operand.fp8.defined()) return {};
  ensure(operand.fp8.is_contiguous() && operand.fp8.sizes() == operand.values.sizes() &&
             operand.scales.numel() == operand.values.size(0),
         "an FP8 copy has its operand's shape");
  return {operand.fp8.data_ptr(), operand.scales.data_ptr<float>()};
}

void ensure_alike(const Tensor& first, std::initializer_list<Tensor> others) {
  for (const Tensor& other : others) {
    ensure(!other.defined() ||
               (other.sizes() == first.sizes() && other.dtype() == first.dtype() && other.device() == first.device()),
           "an op's tensors agree in shape, type and device");
  }
}

}  // namespace finetune::ops
