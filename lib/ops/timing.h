#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <functional>

namespace finetune::ops {

// By the GPU's own clock, for work on the current stream that has run before. It runs once more untimed, so that the
// host is ahead of the device, as it is in training.
inline double seconds_on_gpu(c10::Device device, const std::function<void()>& work) {
  constexpr int kRuns = 2;
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  c10::Event start(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  c10::Event end(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  work();
  start.record(stream);
  for (int run = 0; run < kRuns; ++run) work();
  end.record(stream);
  end.synchronize();
  return start.elapsedTime(end) / 1000 / kRuns;
}

}  // namespace finetune::ops
