#pragma once

#include <cstdint>
#include <functional>
#include <string>

// This header names nothing of CUDA's, since host_kernels.cpp sees the host's stand-ins for those names.
namespace simulated {

// One of the project's kernels with its arguments, from the kernels' host build.
struct HostLaunch {
  std::function<void()> run;
  int64_t matrix_bytes;  // of the arguments that are matrices
};

struct Grid {
  unsigned across;
  unsigned down;
  unsigned threads;
};

// `name` is the CUDA kernel's, demangled. The arguments are copied.
HostLaunch bind_host_kernel(const std::string& name, Grid grid, void** arguments);

std::string demangle(const char* name);
// Whether the bytes lie within one allocation of device memory.
bool on_device(const void* data, size_t bytes = 1);
// Logs a call that the real library would refuse, or that would corrupt memory.
void violation(const std::string& what);

}  // namespace simulated
