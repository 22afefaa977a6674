#include "ops/matmul.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/ones.h>

#include <map>

#include "base/error.h"
#include "kernels/matmul.h"
#include "ops/dispatch.h"

namespace finetune::ops {
namespace {

constexpr int64_t kMostFp8Columns = 1 << 18;
constexpr int64_t kRescaledElements = 16 << 20;

struct Workspace {
  Tensor bytes;
  Tensor ones;  // the weight's side of an FP8 product's scales
};

// Products all run on one stream. The tensors are never freed, as CUDA may be gone when statics are destroyed.
const Workspace& workspace(at::Device device) {
  static auto& by_type = *new std::map<at::DeviceType, Workspace>;
  Workspace& found = by_type[device.type()];
  if (!found.bytes.defined()) {
    found = {at::empty({kernels::kMatmulWorkspaceBytes}, at::device(device).dtype(at::kByte)),
             at::ones({kMostFp8Columns}, at::device(device).dtype(at::kFloat))};
  }
  return found;
}

bool launch(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& addend, double alpha,
            const Tensor& row_scales, kernels::Stream stream) {
  const Workspace& space = workspace(out.device());
  const bool transpose_a = a.stride(1) != 1;
  const bool transpose_b = b.stride(1) != 1;
  const kernels::Matmul product{matrix(transpose_a ? a.t() : a),
                                transpose_a,
                                matrix(transpose_b ? b.t() : b),
                                transpose_b,
                                matrix(addend),
                                matrix(out),
                                static_cast<float>(alpha),
                                pointer<float>(row_scales),
                                row_scales.defined() ? pointer<float>(space.ones) : nullptr};
  return kernels::matmul(product, space.bytes.data_ptr(), stream);
}

void launch_or_fail(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& addend, double alpha,
                    kernels::Stream stream) {
  if (launch(a, b, out, addend, alpha, {}, stream)) return;
  throw MachineError("cuBLASLt cannot multiply {} x {} by {} x {} in {} on this GPU. Try another trainer.precision.",
                     a.size(0), a.size(1), b.size(0), b.size(1), c10::toString(a.scalar_type()));
}

void twin(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& addend, double alpha) {
  Tensor result = out.scalar_type() == at::kFloat ? out : at::empty(out.sizes(), at::kFloat);
  at::addmm_out(result, addend.defined() ? addend.to(at::kFloat) : result, a.to(at::kFloat), b.to(at::kFloat),
                /*beta=*/addend.defined() ? 1 : 0, alpha);
  if (!result.is_same(out)) out.copy_(result);
}

void ensure_product(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& addend) {
  ensure_alike(out, {addend});
  ensure(a.size(1) == b.size(0) && a.size(0) == out.size(0) && b.size(1) == out.size(1) && a.dtype() == b.dtype(),
         "a product's shapes and types agree");
}

}  // namespace

void matmul(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& addend, double alpha) {
  ensure_product(a, b, out, addend);
  dispatch(
      out, [&](kernels::Stream stream) { launch_or_fail(a, b, out, addend, alpha, stream); },
      [&] { twin(a, b, out, addend, alpha); });
}

void matmul_fp8(const Operand& a, const Tensor& weight, const Tensor& out, const Tensor& addend, double alpha) {
  ensure_product(a.fp8, weight.t(), out, addend);
  ensure(out.size(1) <= kMostFp8Columns, "an FP8 product's columns have scales");
  const auto kernel = [&](kernels::Stream stream) {
    const bool aligned = reinterpret_cast<uintptr_t>(a.scales.data_ptr()) % 16 == 0;
    if (aligned && launch(a.fp8, weight.t(), out, addend, alpha, a.scales, stream)) return;
    // Not every GPU takes a scale a row. bfloat16 has the range to hold the product unscaled.
    for_chunks(out.size(0), std::max<int64_t>(kRescaledElements / out.size(1), 1), [&](RowRange rows) {
      const Tensor unscaled = at::empty(rows(out).sizes(), out.options());
      launch_or_fail(rows(a.fp8), weight.t(), unscaled, {}, alpha, stream);
      Tensor result = rows(out);
      if (addend.defined()) {
        at::addcmul_out(result, rows(addend), unscaled, rows(a.scales).unsqueeze(1));
      } else {
        at::mul_out(result, unscaled, rows(a.scales).unsqueeze(1));
      }
    });
  };
  dispatch(out, kernel,
           [&] { twin(a.fp8.to(at::kFloat).mul_(a.scales.unsqueeze(1)), weight.t(), out, addend, alpha); });
}

int64_t matmul_workspace_bytes() {
  return kernels::kMatmulWorkspaceBytes + (4 * kMostFp8Columns) + (2 * kRescaledElements);
}

}  // namespace finetune::ops
