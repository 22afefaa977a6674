#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

#include "base/error.h"

// Each op checks its arguments and runs its kernel for a GPU or for a CPU, and nothing on the meta device, where the
// planner makes a dry run. Its twin, in LibTorch's own ops, says what both must give. Results go to tensors that the
// caller gives. Matrices have unit stride along a row.
namespace finetune::ops {

using at::Tensor;

// A matmul's input. Under FP8, the op that writes `values` also writes fp8 * scales, with one scale a row.
struct Operand {
  Operand() = default;
  Operand(Tensor values, Tensor fp8 = {}, Tensor scales = {})
      : values(std::move(values)), fp8(std::move(fp8)), scales(std::move(scales)) {}

  Tensor values;
  Tensor fp8;
  Tensor scales;
};

// A view of a tensor's storage, from that many elements of `dtype` on. Decoding one token makes thousands of views, and
// each would take several times as long through LibTorch's dispatcher.
inline Tensor view_of(const Tensor& tensor, caffe2::TypeMeta dtype, at::IntArrayRef sizes, at::IntArrayRef strides,
                      int64_t offset) {
  auto view = c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(tensor.storage()),
                                                   tensor.key_set(), dtype);
  view->set_sizes_and_strides(sizes, strides, offset);
  return Tensor(std::move(view));
}

// As Tensor::narrow.
inline Tensor narrow(const Tensor& tensor, int64_t dim, int64_t first, int64_t count) {
  c10::SmallVector<int64_t, 4> sizes(tensor.sizes());
  ensure(first >= 0 && count >= 0 && first + count <= sizes[dim], "a view lies within its tensor");
  if (std::exchange(sizes[dim], count) == count) return tensor;
  return view_of(tensor, tensor.dtype(), sizes, tensor.strides(),
                 tensor.storage_offset() + (first * tensor.strides()[dim]));
}

// Some rows of a tensor that may be undefined.
struct RowRange {
  int64_t first;
  int64_t count;

  Tensor operator()(const Tensor& tensor) const { return tensor.defined() ? narrow(tensor, 0, first, count) : tensor; }
  Operand operator()(const Operand& operand) const {
    return {(*this)(operand.values), (*this)(operand.fp8), (*this)(operand.scales)};
  }
};

// Calls body(RowRange) for each run of at most `size` rows.
template <typename Body>
void for_chunks(int64_t rows, int64_t size, Body body) {
  for (int64_t first = 0; first < rows; first += size) body(RowRange{first, std::min(size, rows - first)});
}

constexpr int64_t round_up(int64_t count, int64_t multiple) { return (count + multiple - 1) / multiple * multiple; }

}  // namespace finetune::ops
