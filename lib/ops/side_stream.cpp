#include "ops/side_stream.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace finetune::ops {
namespace {

c10::Stream current_beside(const c10::Stream& stream) {
  return c10::impl::VirtualGuardImpl(stream.device_type()).getStream(stream.device());
}

void order(const c10::Stream& first, const c10::Stream& then) {
  c10::Event reached(first.device_type());
  reached.record(first);
  reached.block(then);
}

}  // namespace

void synchronize(c10::Device device) {
  if (device.is_cuda()) c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
}

SideStream::SideStream(c10::Device device) {
  if (device.is_cuda()) stream_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

void SideStream::run(const std::function<void()>& work) const {
  if (stream_) order(current_beside(*stream_), *stream_);
  const c10::OptionalStreamGuard guard(stream_);
  work();
}

void SideStream::join() const {
  if (stream_) order(*stream_, current_beside(*stream_));
}

}  // namespace finetune::ops
