#pragma once

#include <span>

#include "ops/operand.h"

namespace finetune::ops {

// A stack of tensors in one allocation. All of a run's large tensors come from arenas, so its memory is taken before
// the first update and cannot fragment. On the meta device an arena has no end, and measures what a real one needs.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  // Gives back, at its end, all that was taken during it.
  class Scope {
   public:
    explicit Scope(Arena& arena) : arena_(arena), mark_(arena.used_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { arena_.used_ = mark_; }

   private:
    Arena& arena_;
    int64_t mark_;
  };

  Arena();  // on the meta device
  Arena(at::Device device, int64_t bytes);
  explicit Arena(Tensor bytes) : bytes_(std::move(bytes)) {}

  // Uninitialised.
  Tensor take(at::IntArrayRef shape, at::ScalarType dtype);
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

// Call before the first CPU tensor is made, for peak_memory to count them.
void count_cpu_tensors();
// Starts its count afresh, for the next run in this process.
void reset_peak_memory(at::Device device);
// Bytes that the GPU's allocator has reserved, or that CPU tensors have held.
int64_t peak_memory(at::Device device);

}  // namespace finetune::ops
