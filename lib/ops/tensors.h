#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <utility>

#include "base/error.h"

namespace finetune::ops {

// Each op checks its arguments, and then runs its GPU or CPU kernel. On the meta device, where the planner makes a dry
// run, an op does nothing. Each op also has a reference implementation in plain ATen (a "reference"), which defines
// what the kernels must compute. The caller provides the output tensors. Matrices have unit stride along a row.

using at::Tensor;

// Sets a variable until the end of the scope, and then restores the previous value.
template <typename T>
class ScopedValue {
 public:
  ScopedValue(T& variable, T value) : variable_(variable), before_(std::exchange(variable, value)) {}
  ScopedValue(const ScopedValue&) = delete;
  ScopedValue& operator=(const ScopedValue&) = delete;
  ~ScopedValue() { variable_ = before_; }

 private:
  T& variable_;
  T before_;
};

// A matmul's input. Under FP8, the op that writes `values` also writes fp8 * scales, with one scale a row.
struct Operand {
  Operand() = default;
  Operand(Tensor values, Tensor fp8 = {}, Tensor scales = {})
      : values(std::move(values)), fp8(std::move(fp8)), scales(std::move(scales)) {}

  Tensor values;
  Tensor fp8;
  Tensor scales;
};

// A view of a tensor's storage, starting `offset` elements of `dtype` in. Bypasses LibTorch's dispatcher, which takes
// several times as long: decoding one token makes thousands of views.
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

// Selects a range of rows, or of columns. An undefined tensor stays undefined.
struct RowRange {
  int64_t first;
  int64_t count;

  int64_t end() const { return first + count; }
  Tensor operator()(const Tensor& tensor) const { return tensor.defined() ? narrow(tensor, 0, first, count) : tensor; }
  Tensor columns(const Tensor& tensor) const { return tensor.defined() ? narrow(tensor, 1, first, count) : tensor; }
  Operand operator()(const Operand& operand) const {
    return {(*this)(operand.values), (*this)(operand.fp8), (*this)(operand.scales)};
  }
};

// Calls body(RowRange) for each run of at most `size` rows.
template <typename Body>
void for_chunks(int64_t rows, int64_t size, Body body) {
  for (int64_t first = 0; first < rows; first += size) body(RowRange{first, std::min(size, rows - first)});
}

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t round_up(int64_t count, int64_t multiple) { return ceil_div(count, multiple) * multiple; }

// A stack of tensors in one allocation. All of a run's large tensors come from arenas, so memory is allocated before
// the first step and cannot fragment. On the meta device an arena is unbounded, and measures the size needed.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  // Frees, at the end of its scope, every tensor that was taken within the scope.
  struct Scope : ScopedValue<int64_t> {
    explicit Scope(Arena& arena) : ScopedValue(arena.used_, arena.used_) {}
  };

  Arena() : Arena(at::kMeta, 0) {}
  Arena(at::Device device, int64_t bytes);
  explicit Arena(Tensor bytes) : bytes_(std::move(bytes)) {}

  Tensor take(at::IntArrayRef shape, at::ScalarType dtype);  // uninitialised
  void clear() { used_ = 0; }

  int64_t peak() const { return peak_; }
  const Tensor& bytes() const { return bytes_; }
  at::Device device() const { return bytes_.device(); }

 private:
  Tensor bytes_;
  int64_t used_ = 0;
  int64_t peak_ = 0;
};

// Host bytes that `device` can copy in the background.
Tensor host_bytes(at::Device device, int64_t count);

// Copies without making the host wait for the device.
Tensor upload(std::span<const int64_t> values, at::Device device, at::ScalarType dtype = at::kLong);

// Call before the first CPU tensor is made, so that peak_memory counts all CPU tensors.
void count_cpu_tensors();
// Restarts the count, for the next run in this process.
void reset_peak_memory(at::Device device);
// Bytes that the GPU's allocator has reserved, or that CPU tensors have held.
int64_t peak_memory(at::Device device);

// Copying, gathering and scaling rows, mostly by LibTorch's own kernels. Unlike direct calls to LibTorch, these ops are
// profiled, and do nothing on the meta device.
void copy(const Tensor& from, const Tensor& to);
void clear(const Tensor& tensor);
void add(const Tensor& addend, const Tensor& to);  // to += addend, broadcast
void scale(const Tensor& tensor, double factor);
void scale_rows(const Tensor& tensor, const Tensor& factors);  // does nothing if `factors` is undefined
void scale_columns(const Tensor& x, const Tensor& factors, const Tensor& out);

void gather_rows(const Tensor& from, const Tensor& index, const Tensor& to);   // to[i] = from[index[i]]
void scatter_rows(const Tensor& from, const Tensor& index, const Tensor& to);  // to[index[i]] = from[i]
// to[:, i] = from[:, index[i]], for a contiguous `to`
void gather_columns(const Tensor& from, const Tensor& index, const Tensor& to);
// to[index[i]] += from[i], where indices may repeat
void scatter_add_rows(const Tensor& from, const Tensor& index, const Tensor& to);
// to[index[i]] += factor * from[i], for a float32 `to`. `scratch` is a float32 tensor with the shape of `from`.
void add_to_rows(const Tensor& from, const Tensor& index, double factor, const Tensor& scratch, const Tensor& to);

// Fills the operand's FP8 copy, if the operand has one.
void cast_to_fp8(const Operand& operand);

// For DoRA, in float32: norms = the L2 norm of each row of `weight`; gains = magnitudes / norms - 1.
void measure_gains(const Tensor& weight, const Tensor& magnitudes, const Tensor& norms, const Tensor& gains);
// For DoRA, in float32: sums += (a * b).sum(0) / divisors. Overwrites `a`.
void add_column_dots(const Tensor& a, const Tensor& b, const Tensor& divisors, const Tensor& sums);

}  // namespace finetune::ops
