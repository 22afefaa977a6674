#include "ops/dispatch.h"

#include <ATen/Parallel.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/stack.h>
#include <fmt/ranges.h>

#include "ops/device.h"
#include "ops/streams.h"

namespace finetune::ops {
namespace {

bool kernels_on_host = false;
bool references_only = false;

kernels::DType kernel_type(at::ScalarType dtype) {
  if (dtype == at::kHalf) return kernels::DType::Float16;
  if (dtype == at::kBFloat16) return kernels::DType::BFloat16;
  if (dtype == at::kFloat8_e4m3fn) return kernels::DType::Fp8;
  ensure(dtype == at::kFloat, "a kernel's matrix holds floating-point numbers");
  return kernels::DType::Float32;
}

void cast_reference(const Operand& out) {
  const Tensor largest = out.values.abs().amax(1).to(at::kFloat).clamp_min(1e-30);
  out.scales.copy_(largest / kernels::kLargestFp8);
  out.fp8.copy_(out.values * at::full_like(largest, kernels::kLargestFp8).div_(largest).unsqueeze(1));
}

constexpr double kFp8Tolerance = 0x1p-3;  // a value that is rounded the other way is a whole step off
constexpr double kCodesTolerance = 1e-3;  // a value on a threshold may get either code

// Works in blocks, so that a GPU needs no memory for a whole copy.
void for_blocks(const Tensor& tensor, const std::function<void(RowRange)>& body) {
  for_chunks(tensor.size(0), reference_block_rows(at::kCUDA, tensor.numel() / std::max<int64_t>(tensor.size(0), 1)),
             std::cref(body));
}

void copy_in_blocks(const Tensor& from, const Tensor& to) {
  for_blocks(from, [&](RowRange rows) { rows(to).copy_(rows(from)); });
}

std::vector<Tensor> on_host(const std::vector<Tensor>& tensors) {
  std::vector<Tensor> copies;
  for (const Tensor& x : tensors) copy_in_blocks(x, copies.emplace_back(x.new_empty(x.sizes(), at::device(at::kCPU))));
  return copies;
}

bool has_nan(const Tensor& x) {
  bool found = false;
  for_blocks(x, [&](RowRange rows) { found = found || std::isnan(rows(x).to(at::kFloat).max().item<float>()); });
  return found;
}

}  // namespace

KernelsOnHost::KernelsOnHost() : ScopedValue(kernels_on_host, true) {}
ReferencesOnly::ReferencesOnly() : ScopedValue(references_only, true) {}

void use_references(bool enabled) { references_only = enabled; }
bool runs_gpu_kernels(at::Device device) { return device.is_cuda() && !references_only; }
bool runs_cpu_kernels(at::Device device) { return device.is_cpu() && !references_only && !kernels_on_host; }
bool runs_gpu_code(at::Device device) {
  return !references_only && (device.is_cuda() || (device.is_cpu() && kernels_on_host));
}

void dispatch(const char* op, std::initializer_list<Tensor> outputs, const Kernel& kernel, const CpuKernel& cpu,
              const std::function<void()>& reference) {
  const at::Device device = outputs.begin()->device();
  if (device.is_meta()) return;
  const ProfiledOp profiled("{}", op);
  if (cpu && runs_cpu_kernels(device)) return cpu();
  if (!runs_gpu_code(device)) return reference();
  const auto launch = [&] { kernel(current_stream(device)); };
  ReferenceComparison::current != nullptr ? ReferenceComparison::current->run(op, outputs, launch, reference)
                                          : launch();
}

void dispatch_rows(const char* op, const Operand& out, const Kernel& kernel, const CpuKernel& cpu,
                   const std::function<void(RowRange)>& reference, const Tensor& other_output) {
  const auto by_blocks = [&](const std::function<void(RowRange)>& fill) {
    const int64_t block = reference_block_rows(out.values.device().type(), out.values.size(1));
    for_chunks(out.values.size(0), block, [&](RowRange rows) {
      if (fill) fill(rows);
      if (out.fp8.defined()) cast_reference(rows(out));
    });
  };
  const auto cpu_and_cast = [&] {
    cpu();
    if (out.fp8.defined()) by_blocks({});
  };
  dispatch(op, {out.values, out.fp8, out.scales, other_output}, kernel, cpu ? cpu_and_cast : CpuKernel(),
           [&] { by_blocks(reference); });
}

int64_t reference_block_rows(at::DeviceType device, int64_t columns) {
  constexpr int64_t kElementsOnGpu = 1 << 20;
  constexpr int64_t kElementsPerThread = 64 << 10;
  const int64_t elements = device == at::kCUDA ? kElementsOnGpu : kElementsPerThread * at::get_num_threads();
  return std::max<int64_t>(1, elements / std::max<int64_t>(columns, 1));
}

int64_t reference_workspace_bytes(at::DeviceType device, int64_t rows, int64_t columns) {
  const int64_t temporaries = device == at::kCUDA ? 16 : 7;  // a GPU also draws random bits in tensors
  return temporaries * std::min(rows, reference_block_rows(device, columns)) * columns * 4;
}

kernels::Matrix matrix(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  ensure(tensor.dim() == 2 && (tensor.stride(1) == 1 || tensor.size(1) == 1), "a kernel's matrix is row-major");
  return {tensor.data_ptr(), kernel_type(tensor.scalar_type()), tensor.size(0), tensor.size(1),
          std::max(tensor.stride(0), tensor.size(1))};
}

kernels::Fp8Rows raw(const Operand& operand) {
  if (!operand.fp8.defined()) return {};
  ensure(operand.fp8.is_contiguous() && operand.fp8.sizes() == operand.values.sizes() &&
             operand.scales.numel() == operand.values.size(0),
         "an FP8 copy has its operand's shape");
  return {operand.fp8.data_ptr(), operand.scales.data_ptr<float>()};
}

void ensure_alike(const Tensor& first, std::initializer_list<Tensor> others) {
  const auto alike = [&](const Tensor& x) {
    return !x.defined() || (x.sizes() == first.sizes() && x.dtype() == first.dtype() && x.device() == first.device());
  };
  ensure(std::ranges::all_of(others, alike), "an op's tensors agree in shape, type and device");
}

std::vector<std::string> describe_failures(const std::vector<CheckResult>& results) {
  std::vector<std::string> lines;
  for (const CheckResult& result : results) {
    const auto& [name, error, tolerance, refusal, op] = result;
    if (result.passed()) continue;
    lines.push_back(refusal.empty()
                        ? fmt::format("{} is off by {:.3g}, where {:.3g} is allowed", name, error, tolerance)
                        : fmt::format("{} was refused: {}", name, refusal.substr(0, refusal.find('\n'))));
  }
  return lines;
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  const bool codes = !expected.is_floating_point();
  Tensor worst = at::zeros({2}, expected.options().dtype(at::kFloat));  // the largest difference and magnitude
  for_blocks(expected, [&](RowRange rows) {
    const Tensor wanted = rows(expected).to(at::kFloat);
    const Tensor given = rows(actual).to(expected.device()).to(at::kFloat);
    if (codes) {
      worst[0].add_(given.ne(wanted).sum());
    } else {
      worst = worst.maximum(at::stack({(given - wanted).abs_().masked_fill_(given == wanted, 0).max(),
                                       wanted.abs().masked_fill_(wanted.isinf(), 0).max()}));
    }
  });
  const auto difference = worst[0].item<double>();
  // Below its least normal number, float16 has a fixed step.
  const double least = expected.scalar_type() == at::kHalf ? 0x1p-14 : 1e-30;
  return difference / (codes ? static_cast<double>(expected.numel()) : std::max(worst[1].item<double>(), least));
}

double tolerance_in_a_run(at::ScalarType dtype) {
  if (dtype == at::kFloat) return 0x1p-12;
  return dtype == at::kHalf ? 0x1p-9 : 0x1p-6;
}

// An output may also be an input, so outputs are restored between the two runs, from copies on the host.
void ReferenceComparison::run(const char* op, std::span<const Tensor> outputs, const std::function<void()>& kernel,
                              const std::function<void()>& reference) {
  std::vector<Tensor> written;
  std::string identity = op;
  for (const Tensor& output : outputs) {
    if (!output.defined()) continue;
    written.push_back(output.stride(-1) == 1 || output.dim() != 2 ? output : output.t());
    identity += fmt::format(" {} {}", fmt::join(output.sizes(), "x"), fmt::join(output.strides(), ","));
  }
  const auto [entry, is_new] = agreed_.emplace(identity, true);
  bool& agreed = entry->second;
  if (!conclusive_ || !is_new) return agreed ? kernel() : reference();

  const std::vector<Tensor> before = on_host(written);
  kernel();
  const std::vector<Tensor> by_kernel = on_host(written);
  for (size_t i = 0; i < written.size(); ++i) copy_in_blocks(before[i], written[i]);
  reference();

  conclusive_ = std::ranges::none_of(written, has_nan);
  for (size_t i = 0; i < written.size() && conclusive_; ++i) {
    double tolerance = written[i].is_floating_point() ? tolerance_ : kCodesTolerance;
    if (written[i].scalar_type() == at::kFloat8_e4m3fn) tolerance = kFp8Tolerance;
    const std::string name = fmt::format("{} ({})", op, fmt::join(written[i].sizes(), " x "));
    const CheckResult result{name, relative_error(by_kernel[i], written[i]), tolerance, {}, op};
    if (!result.passed()) failures_.push_back(result);
    agreed = agreed && result.passed();
  }
}

}  // namespace finetune::ops
