#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <functional>
#include <map>
#include <tuple>

#include "ops/tensors.h"
#include "simd/kernels.h"

// How an op chooses between its GPU kernel, its CPU kernel and its reference implementation, and how they are compared.
namespace finetune::ops {

// Within its scope, CPU tensors go to the GPU's kernels, except in matmuls, which run their reference implementation.
// Only for programs that link the kernels' host build.
struct KernelsOnHost : ScopedValue<bool> {
  KernelsOnHost();
};

// Within its scope, ops run their reference implementations.
struct ReferencesOnly : ScopedValue<bool> {
  ReferencesOnly();
};

// Chooses reference implementations for the whole process, on any device: `trainer.kernels: plain`.
void use_references(bool enabled);
bool runs_gpu_kernels(at::Device device);
bool runs_cpu_kernels(at::Device device);
// As runs_gpu_kernels, but also true for the CPU under KernelsOnHost.
bool runs_gpu_code(at::Device device);

// Raw arguments for kernels. An undefined tensor becomes an absent argument.
kernels::Matrix matrix(const Tensor& tensor);
template <typename T>
T* pointer(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<T>() : nullptr;
}

// Converts a tensor to the type of a kernel's parameter.
struct RawTensor {
  operator kernels::Matrix() const { return matrix(tensor); }
  template <typename T>
  operator T*() const {
    return pointer<std::remove_const_t<T>>(tensor);
  }

  const Tensor& tensor;
};

inline RawTensor raw(const Tensor& tensor) { return {tensor}; }
kernels::Fp8Rows raw(const Operand& operand);
template <typename T>
auto raw(const T& argument) {
  if constexpr (requires { argument.for_kernel(); })
    return argument.for_kernel();
  else if constexpr (std::is_invocable_v<T>)
    return argument();
  else
    return argument;
}

// Binds a kernel's arguments, and converts them only at the launch, since meta tensors have no data. A tensor becomes a
// matrix or a pointer, an Operand its FP8 copy, and a function its result. A GPU's kernel also gets the stream.
template <typename Function, typename... Args>
auto bind_kernel(Function function, Args&&... args) {
  return [function, held = std::tuple<Args...>(std::forward<Args>(args)...)](auto... stream) {
    std::apply([&](const auto&... each) { function(raw(each)..., stream...); }, held);
  };
}

using Kernel = std::function<void(kernels::Stream)>;
using CpuKernel = std::function<void()>;  // empty if the CPU runs the reference implementation

// Runs the implementation for the device of the first output. `outputs` are all the tensors that the op writes, and any
// but the first may be undefined.
void dispatch(const char* op, std::initializer_list<Tensor> outputs, const Kernel& kernel, const CpuKernel& cpu,
              const std::function<void()>& reference);

// As `dispatch`, for an op whose rows are independent. The reference is given blocks of rows, so that its temporaries
// stay in the cache. Only the GPU's kernel has to fill out.fp8: this function casts the other implementations' results.
void dispatch_rows(const char* op, const Operand& out, const Kernel& kernel, const CpuKernel& cpu,
                   const std::function<void(RowRange)>& reference, const Tensor& other_output = {});

// The rows in such a block, and a bound on a reference's temporaries.
int64_t reference_block_rows(at::DeviceType device, int64_t columns);
int64_t reference_workspace_bytes(at::DeviceType device, int64_t rows, int64_t columns);

// Checks that each defined tensor has the shape, type and device of the first.
void ensure_alike(const Tensor& first, std::initializer_list<Tensor> others);

struct CheckResult {
  std::string name;
  double error = 0;  // see relative_error
  double tolerance = 0;
  std::string refusal;  // the library's message, if the library refused to run
  std::string op;       // in a ReferenceComparison, the name given to `dispatch`

  bool passed() const { return error <= tolerance; }
};

// A line for each result that did not pass.
std::vector<std::string> describe_failures(const std::vector<CheckResult>& results);

// The largest difference over the largest expected magnitude, or NaN if either tensor has a NaN. Equal infinities
// agree. For integers, the share of elements that differ. The tensors may be on different devices.
double relative_error(const Tensor& actual, const Tensor& expected);

// How far a healthy GPU may be from the references in that type: two units in the last place, or for float32 the effect
// of summing a whole vocabulary in another order.
double tolerance_in_a_run(at::ScalarType dtype);

// Within its scope, the first call of a GPU op with each shape runs both the kernel and the reference implementation.
// The reference's result is kept, so an error never spreads to later ops. A kernel that disagreed is not run again.
class ReferenceComparison {
 public:
  explicit ReferenceComparison(at::ScalarType dtype) : tolerance_(tolerance_in_a_run(dtype)) {}

  void run(const char* op, std::span<const Tensor> outputs, const std::function<void()>& kernel,
           const std::function<void()>& reference);

  // The failures since the previous call.
  std::vector<CheckResult> take_failures() { return std::exchange(failures_, {}); }
  // False once a reference has given NaN, as happens with broken weights. No later op can be judged.
  bool conclusive() const { return conclusive_; }

  static inline ReferenceComparison* current = nullptr;

 private:
  ScopedValue<ReferenceComparison*> as_current_{current, this};
  double tolerance_;
  std::map<std::string, bool> agreed_;  // by op and shape
  std::vector<CheckResult> failures_;
  bool conclusive_ = true;
};

}  // namespace finetune::ops
