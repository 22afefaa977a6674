// Device memory and pinned host memory, and copies between them.
#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "simulator.h"

namespace simulated {
namespace {

constexpr size_t kPage = 2 << 20;  // the driver's granularity
constexpr int64_t kContextBytes = 500 << 20;

// Allocations of one kind, each a mapping with a gap after it.
class Allocations {
 public:
  void* add(size_t bytes, int protection) {
    void* area = mmap(nullptr, bytes + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    mprotect(area, bytes, protection);
    sizes_[static_cast<const char*>(area)] = bytes;
    return area;
  }

  // Gives its size, or 0 if there is no such allocation.
  int64_t remove(void* data) {
    const auto entry = sizes_.extract(static_cast<const char*>(data));
    if (entry.empty()) return 0;
    munmap(data, entry.mapped() + kPage);
    return static_cast<int64_t>(entry.mapped());
  }

  bool hold(const void* data, size_t bytes) const {
    const auto* first = static_cast<const char*>(data);
    const auto after = sizes_.upper_bound(first);
    return after != sizes_.begin() && first + bytes <= std::prev(after)->first + std::prev(after)->second;
  }

 private:
  std::map<const char*, size_t> sizes_;
};

struct Memory {
  Allocations device;
  Allocations pinned;
  int64_t allocated = 0;
  int64_t locked = 0;  // the bytes of `pinned`
  int64_t in_libraries = kContextBytes;

  int64_t free() const { return static_cast<int64_t>(settings().card.memory_mib << 20) - allocated - in_libraries; }
};

Memory& memory() {
  static auto& only = *new Memory;
  return only;
}

// Without computing, the device holds zeros. A single byte is a check's verdict, and says that it passed.
void read_uncomputed(void* to, size_t bytes) { std::memset(to, bytes == 1 ? 1 : 0, bytes); }

}  // namespace

bool on_device(const void* data, size_t bytes) {
  const auto held = lock();
  return memory().device.hold(data, bytes);
}

bool is_pinned(const void* data, size_t bytes) {
  const auto held = lock();
  return memory().pinned.hold(data, bytes);
}

bool take_library_memory(int64_t bytes) {
  const auto held = lock();
  if (bytes > memory().free()) return false;
  memory().in_libraries += bytes;
  return true;
}

}  // namespace simulated

using namespace simulated;

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  if (const cudaError_t status = open_context(); status != cudaSuccess) return status;
  const auto held = lock();
  *total = settings().card.memory_mib << 20;
  *free = memory().free();
  return context_status();
}

// New memory holds NaN in every floating-point type. Without computing, the host faults if it touches it.
cudaError_t cudaMalloc(void** devPtr, size_t size) {
  if (const cudaError_t status = open_context(); status != cudaSuccess) return status;
  if (const cudaError_t status = refuse_in_capture("cudaMalloc"); status != cudaSuccess) return status;
  *devPtr = nullptr;
  if (size == 0) return cudaSuccess;
  const auto held = lock();
  const auto bytes = static_cast<int64_t>((size + kPage - 1) / kPage * kPage);
  if (bytes > memory().free()) return fail(cudaErrorMemoryAllocation);
  *devPtr = memory().device.add(bytes, settings().computes ? PROT_READ | PROT_WRITE : PROT_NONE);
  if (settings().computes) std::memset(*devPtr, 0xFF, bytes);
  memory().allocated += bytes;
  count("peak_bytes", std::max<int64_t>(memory().allocated - counted("peak_bytes"), 0));
  return cudaSuccess;
}

cudaError_t cudaFree(void* devPtr) {
  if (const cudaError_t status = refuse_in_capture("cudaFree"); status != cudaSuccess || devPtr == nullptr)
    return status;
  finish_all();
  const auto held = lock();
  const int64_t bytes = memory().device.remove(devPtr);
  memory().allocated -= bytes;
  return bytes > 0 ? cudaSuccess : fail(cudaErrorInvalidValue, "cudaFree: not an allocation");
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned /*flags*/) {
  if (const cudaError_t status = open_context(); status != cudaSuccess) return status;
  if (const cudaError_t status = refuse_in_capture("cudaHostAlloc"); status != cudaSuccess) return status;
  const auto held = lock();
  *pHost = memory().pinned.add(size, PROT_READ | PROT_WRITE);
  memory().locked += static_cast<int64_t>(size);
  count("peak_pinned_bytes", std::max<int64_t>(memory().locked - counted("peak_pinned_bytes"), 0));
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* ptr) {
  if (const cudaError_t status = refuse_in_capture("cudaFreeHost"); status != cudaSuccess) return status;
  finish_all();
  const auto held = lock();
  const int64_t bytes = memory().pinned.remove(ptr);
  memory().locked -= bytes;
  return bytes > 0 ? cudaSuccess : fail(cudaErrorInvalidValue, "cudaFreeHost: not an allocation");
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  *attributes = {};
  attributes->type = is_pinned(ptr) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  if (on_device(ptr)) attributes->type = cudaMemoryTypeDevice;
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(ptr);
  return cudaGetDevice(&attributes->device);
}

// Pinned memory is read and written when the stream gets there. Pageable memory is read at once, or makes the host
// wait.
cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind, cudaStream_t stream) {
  if (count == 0 || context_status() != cudaSuccess) return context_status();
  const bool from_host = !on_device(src, count);
  const bool to_host = !on_device(dst, count);
  if (kind != cudaMemcpyDefault &&
      (from_host != (kind == cudaMemcpyHostToDevice) || to_host != (kind == cudaMemcpyDeviceToHost))) {
    return fail(cudaErrorInvalidValue, fmt::format("cudaMemcpyAsync: the pointers do not suit kind {}", int{kind}));
  }
  const bool pageable = (from_host && !is_pinned(src, count)) || (to_host && !is_pinned(dst, count));
  if (pageable && refuse_in_capture("a copy of pageable memory") != cudaSuccess) return cudaPeekAtLastError();
  if (from_host) simulated::count("bytes_to_device", static_cast<int64_t>(count));
  if (to_host) simulated::count("bytes_to_host", static_cast<int64_t>(count));
  if (to_host && !settings().computes && (pageable || count < kPage)) read_uncomputed(dst, count);

  if (from_host && pageable && settings().computes) {
    launch(stream, [dst, staged = std::string(static_cast<const char*>(src), count)] {
      std::memcpy(dst, staged.data(), staged.size());
    });
  } else {
    launch(stream, [=] { std::memmove(dst, src, count); });
  }
  if (to_host && pageable) finish(stream);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  if (count > 0 && !on_device(devPtr, count)) return fail(cudaErrorInvalidValue, "cudaMemsetAsync: not device memory");
  launch(stream, [=] { std::memset(devPtr, value, count); });
  return context_status();
}

// A machine with SIMULATED_GPU_HOST_MIB, less what this process has pinned, and in no control group.
extern "C" FILE* fopen64(const char* path, const char* mode) {  // NOLINT(readability-inconsistent-*)
  static const auto real = reinterpret_cast<FILE* (*)(const char*, const char*)>(dlsym(RTLD_NEXT, "fopen64"));
  const bool is_meminfo = std::strcmp(path, "/proc/meminfo") == 0;
  if ((!is_meminfo && std::strcmp(path, "/proc/self/cgroup") != 0) || settings().host_bytes == 0)
    return real(path, mode);
  FILE* file = fdopen(memfd_create("simulated", MFD_CLOEXEC), "w+");
  if (is_meminfo) fmt::print(file, "MemAvailable: {} kB\n", (settings().host_bytes - memory().locked) >> 10);
  std::fseek(file, 0, SEEK_SET);
  return file;
}

// Without computing, weights are never read, and may be a sparse file. Reading it ahead would fill the page cache.
extern "C" int madvise(void* address, size_t length, int advice) noexcept {  // NOLINT(readability-inconsistent-*)
  if (advice == MADV_WILLNEED && !settings().computes) return 0;
  return static_cast<int>(syscall(SYS_madvise, address, length, advice));
}

// So would the kernel's reading around each of the samples that make the weights' fingerprint.
// NOLINTNEXTLINE(readability-inconsistent-*)
extern "C" void* mmap(void* address, size_t length, int protection, int flags, int file, off_t offset) noexcept {
  static const auto real = reinterpret_cast<decltype(&mmap)>(dlsym(RTLD_NEXT, "mmap"));
  void* area = real(address, length, protection, flags, file, offset);
  if (area != MAP_FAILED && file >= 0 && !settings().computes) madvise(area, length, MADV_RANDOM);
  return area;
}
