#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

#include "ops/tensors.h"

// A case calls some ops on made-up inputs. checks.cpp runs each case by the kernels and by the references.
namespace finetune::ops {

// Makes the same seeded inputs on any device, and collects a case's outputs. Matrices are strided, as in the model.
struct Inputs {
  at::Device device;
  at::ScalarType dtype;
  int64_t rows;
  int64_t columns;
  at::Generator generator = at::detail::createCPUGenerator(1);
  std::vector<Operand> outputs;

  Tensor floats(at::IntArrayRef shape) const { return at::randn(shape, generator).to(device); }
  Tensor integers(int64_t count, int64_t end) const {
    return at::randint(end, {count}, generator, at::kLong).to(device);
  }
  Tensor token_keys(int64_t count) const { return integers(count, int64_t{1} << 40); }
  Tensor matrix(int64_t height, int64_t width) const {
    return floats({height, width + 8}).to(dtype).slice(1, 0, width);
  }
  Tensor matrix() const { return matrix(rows, columns); }
  Tensor fp8(int64_t height, int64_t width) const {
    return at::randn({height, width}, generator).to(at::kFloat8_e4m3fn).to(device);
  }
  Operand operand(int64_t width) const { return {matrix(rows, width), fp8(rows, width), floats({rows})}; }

  // Marks a tensor or an operand to be compared when the case has ended.
  template <typename Output>
  Output checked(Output output) {
    outputs.emplace_back(output);
    return output;
  }
  Tensor output(int64_t height, int64_t width) { return checked(matrix(height, width)); }
  Tensor output() { return output(rows, columns); }
};

using Shapes = std::vector<std::pair<int64_t, int64_t>>;  // rows and columns

struct KernelCase {
  const char* name;
  void (*run)(Inputs&);
  std::vector<at::ScalarType> types = {at::kFloat, at::kHalf, at::kBFloat16};
  int capability = 0;  // the least that a GPU needs
  Shapes more_shapes;  // than those that every case gets
};

// In expert_checks.cpp, packed_checks.cpp and recurrence_checks.cpp.
std::vector<KernelCase> expert_cases();
std::vector<KernelCase> packed_cases();
std::vector<KernelCase> recurrence_cases();

}  // namespace finetune::ops
