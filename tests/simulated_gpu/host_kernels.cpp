// The project's kernels, built for the host, and found by the name of the CUDA kernel that was launched.
#include "host_kernels.h"

#include <cuda_runtime.h>

#include <map>
#include <regex>
#include <span>
#include <tuple>
#include <typeinfo>

#include "kernels/cached_attention.h"
#include "kernels/convolution.h"
#include "kernels/delta_rule.h"
#include "kernels/four_bit.h"
#include "kernels/fused.h"
#include "kernels/fused_glu.h"
#include "kernels/grouped_matmul.h"

namespace simulated {
namespace {

using namespace finetune::kernels;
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

int64_t checked_bytes(const LoraFactor& factor) { return checked_bytes(factor.values); }

int64_t checked_bytes(const Unfinished& in) {
  return checked_bytes(in.values) + checked_bytes(in.row_scales) + checked_bytes(in.left) + checked_bytes(in.right) +
         checked_bytes(in.finished);
}

int64_t checked_bytes(const FusedResult& out) {
  return checked_bytes(out.values) + checked_bytes(out.right) + checked_bytes(out.product);
}

int64_t checked_bytes(const fused::Glu& glu) {
  int64_t bytes = checked_bytes(glu.gate_up) + checked_bytes(glu.row_scales) + checked_bytes(glu.product) +
                  checked_bytes(glu.partials);
  for (const fused::GluModule& module : glu.modules)
    bytes += checked_bytes(module.factor) + checked_bytes(module.thin) + checked_bytes(module.gradient);
  return bytes;
}

int64_t checked_bytes(const Convolution& convolution) {
  checked_bytes(convolution.history);
  return checked_bytes(convolution.weights) + checked_bytes(convolution.bias) + checked_bytes(convolution.inputs) +
         checked_bytes(convolution.offsets) + checked_bytes(convolution.readers);
}

int64_t checked_bytes(const DeltaTokens& tokens) {
  return checked_bytes(tokens.q) + checked_bytes(tokens.k) + checked_bytes(tokens.v) + checked_bytes(tokens.b) +
         checked_bytes(tokens.a);
}

int64_t checked_bytes(const DeltaRule& rule) {
  return checked_bytes(static_cast<const DeltaTokens&>(rule)) + checked_bytes(rule.a_log) + checked_bytes(rule.dt_bias);
}

int64_t checked_bytes(const DeltaChunks& chunks) {
  return checked_bytes(chunks.chunks) + checked_bytes(chunks.trees) + checked_bytes(chunks.inverses) +
         checked_bytes(chunks.scores) + checked_bytes(chunks.decays) + checked_bytes(chunks.updates) +
         checked_bytes(chunks.states);
}

// Only the rows' own keys are read, so the cache's size says nothing.
int64_t checked_bytes(const CachedAttention& attention) {
  checked_bytes(attention.cache);
  return checked_bytes(attention.table) + checked_bytes(attention.entries) + checked_bytes(attention.positions);
}

int64_t checked_bytes(const Routing& routing) {
  return checked_bytes(routing.logits) + checked_bytes(routing.choices) + checked_bytes(routing.weights) +
         checked_bytes(routing.log_sums);
}

int64_t checked_bytes(const ExpertSlots& sorted) { return checked_bytes(sorted.slots) + checked_bytes(sorted.offsets); }

// No more experts are read than there are slots.
int64_t checked_bytes(const ExpertMatrices& matrices, const ExpertSlots& sorted) {
  return checked_bytes(matrices.values) + (matrices.stride * matrices.parts * std::min(sorted.experts, sorted.count));
}

int64_t checked_bytes(const GroupedMatmul& matmul) {
  return checked_bytes(matmul.sorted) + checked_bytes(matmul.x) + checked_bytes(matmul.weights, matmul.sorted) +
         checked_bytes(matmul.u) + checked_bytes(matmul.factor, matmul.sorted) + checked_bytes(matmul.bias) +
         checked_bytes(matmul.bias_weights) + checked_bytes(matmul.out);
}

int64_t checked_bytes(const GroupedGradient& gradient) {
  return checked_bytes(gradient.sorted) + checked_bytes(gradient.wide) + checked_bytes(gradient.thin) +
         checked_bytes(gradient.out);
}

template <typename... Arguments>
int64_t bytes_of_launch(const Arguments&... arguments) {
  return (checked_bytes(arguments) + ...);
}

// The kernel that adds up the GLU's partial sums is told of the wide matrices, but does not touch them.
template <typename Partials>
requires(!std::is_same_v<Partials, Matrix>) int64_t
    bytes_of_launch(const fused::Glu& glu, const Partials& /*partials*/) {
  return checked_bytes(glu) - checked_bytes(glu.gate_up);
}

// Here the codes are the weight's matrix.
template <typename... Others>
int64_t bytes_of_launch(const Matrix& x, const FourBitProjection& projection, const Others&... others) {
  int64_t bytes = bytes_of_launch(x, others...);
  for (const FourBitProjection::Module& module : std::span(projection.modules, projection.count)) {
    const int64_t codes = module.outs * x.columns / 2;
    if (!on_device(module.codes, codes)) violation("a kernel's codes are not in device memory");
    bytes += codes;
  }
  return bytes;
}

template <typename... Parameters>
HostLaunch bind(void (*kernel)(Parameters...), Grid grid, void** arguments) {
  std::tuple<Parameters...> values;
  std::apply([&](auto&... value) { ((value = *static_cast<Parameters*>(*arguments++)), ...); }, values);
  const cudaLaunchConfig_t config{dim3(grid.across, grid.down), dim3(grid.threads)};
  return {[=] { run_grid(config, [&] { std::apply(kernel, values); }); },
          std::apply([](const auto&... value) { return bytes_of_launch(value...); }, values)};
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
