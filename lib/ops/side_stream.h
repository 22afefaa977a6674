#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <functional>
#include <optional>

namespace finetune::ops {

// The host waits for the device's current stream.
void synchronize(c10::Device device);

// GPU work that runs beside the current stream's. On other devices it runs at once.
class SideStream {
 public:
  explicit SideStream(c10::Device device);

  // The work starts after all that the current stream holds so far.
  void run(const std::function<void()>& work) const;
  // The current stream goes on only after all the work given so far.
  void join() const;

 private:
  std::optional<c10::Stream> stream_;
};

}  // namespace finetune::ops
