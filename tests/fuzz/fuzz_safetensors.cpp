// Whatever opens must be readable to its last byte, and must write again.

#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "weights/safetensors.h"

using namespace finetune;

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const Descriptor file(memfd_create("weights", 0));
  ensure(write(file.get(), data, size) == static_cast<ssize_t>(size), "memory takes the input");
  try {
    const SafetensorsFile opened(fmt::format("/proc/self/fd/{}", file.get()));
    safetensors_sha256(opened.tensors(), opened.metadata());
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
