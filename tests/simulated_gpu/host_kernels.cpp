// The project's kernels, built for the host, and found by the name of the CUDA kernel that was launched.
#include "host_kernels.h"

#include <cuda_runtime.h>

#include <map>
#include <regex>
#include <tuple>
#include <typeinfo>

#include "kernels/types.h"

namespace simulated {
namespace {

using finetune::kernels::Matrix;
using Binder = HostLaunch (*)(Grid, void**);

std::map<std::string, Binder>& binders() {
  static auto& all = *new std::map<std::string, Binder>;
  return all;
}

// Such as "glu_kernel<__half, 8>", which both builds spell alike.
std::string short_name(const std::string& name) {
  static const auto& pattern = *new std::regex(R"(\w+_kernel(<[^(]*>)?)");
  std::smatch found;
  return std::regex_search(name, found, pattern) ? found.str() : name;
}

int64_t checked_bytes(const Matrix& matrix) {
  if (matrix.data == nullptr || matrix.rows == 0 || matrix.columns == 0) return 0;
  const int64_t size = size_of(matrix.dtype);
  if (!on_device(matrix.data, (((matrix.rows - 1) * matrix.stride) + matrix.columns) * size)) {
    violation("a kernel's matrix is not in device memory");
  }
  return matrix.rows * matrix.columns * size;
}

template <typename T>
int64_t checked_bytes(const T& argument) {
  if constexpr (std::is_pointer_v<T>) {
    if (argument != nullptr && !on_device(argument)) violation("a kernel's pointer is not to device memory");
  }
  return 0;
}

template <typename... Parameters>
HostLaunch bind(void (*kernel)(Parameters...), Grid grid, void** arguments) {
  std::tuple<Parameters...> values;
  std::apply([&](auto&... value) { ((value = *static_cast<Parameters*>(*arguments++)), ...); }, values);
  const cudaLaunchConfig_t config{dim3(grid.across, grid.down), dim3(grid.threads)};
  return {[=] { run_grid(config, [&] { std::apply(kernel, values); }); },
          std::apply([](const auto&... value) { return (checked_bytes(value) + ...); }, values)};
}

// Naming `enrolled` adds the kernel to the binders, when this library is loaded.
template <auto Kernel>
struct Enrolment {
  static inline const bool enrolled =
      binders()
          .emplace(short_name(demangle(typeid(Enrolment).name())),
                   [](Grid grid, void** arguments) { return simulated::bind(Kernel, grid, arguments); })
          .second;
};

template <auto Kernel, typename... Ignored>
cudaError_t enrol(const Ignored&... /*arguments*/) {
  return Enrolment<Kernel>::enrolled ? cudaSuccess : cudaErrorInvalidConfiguration;
}

}  // namespace

HostLaunch bind_host_kernel(const std::string& name, Grid grid, void** arguments) {
  static auto& by_full_name = *new std::map<std::string, Binder>;
  Binder& binder = by_full_name[name];
  if (binder == nullptr) binder = binders().at(short_name(name));
  return binder(grid, arguments);
}

}  // namespace simulated

// The launchers are compiled only so that they name every kernel that the product has.
#define cudaLaunchKernelEx(config, kernel, ...) simulated::enrol<kernel>(config, __VA_ARGS__)
#include "kernels/host/kernels.cpp"
