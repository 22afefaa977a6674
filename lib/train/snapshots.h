#pragma once

#include <array>

#include "ops/memory.h"
#include "ops/side_stream.h"

namespace finetune {

// Host copies of the adapter, taken beside the compute. An update that ruins the adapter shows only in the next
// update's loss, so the last good one is the one before the current.
class Snapshots {
 public:
  explicit Snapshots(const ops::Tensor& parameters) : parameters_(parameters), stream_(parameters.device()) {
    for (ops::Tensor& copy : copies_)
      copy = ops::host_bytes(parameters.device(), 4 * parameters.numel()).view(at::kFloat);
  }

  // Before an update's passes; and before its optimizer step.
  void start() const {
    stream_.run([&] { copies_[1 - good_].copy_(parameters_, /*non_blocking=*/true); });
  }
  void join() const { stream_.join(); }
  // The adapter that was copied gave a finite loss.
  void confirm() { good_ = 1 - good_; }

  const ops::Tensor& last_good() const {
    stream_.finish();
    return copies_[good_];
  }

 private:
  ops::Tensor parameters_;
  ops::SideStream stream_;
  std::array<ops::Tensor, 2> copies_;
  size_t good_ = 0;
};

}  // namespace finetune
