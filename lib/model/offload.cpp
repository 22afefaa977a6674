#include "model/offload.h"

#include "ops/rows.h"

namespace finetune {

Offload::Offload(ops::Arena& device, ops::Arena& host, int64_t bytes)
    : host_(host),
      buffers_{Buffer{device.take({bytes}, at::kByte), ops::SideStream(device.device())},
               Buffer{device.take({bytes}, at::kByte), ops::SideStream(device.device())}} {}

ops::Arena Offload::open(int64_t layer) const {
  const Buffer& buffer = buffers_[layer % 2];
  buffer.stream.join();
  return ops::Arena(buffer.bytes);
}

void Offload::store(int64_t layer, const ops::Arena& filled) {
  const ops::Tensor parked = stored_[layer] = host_.take({filled.peak()}, at::kByte);
  const Buffer& buffer = buffers_[layer % 2];
  buffer.stream.run([&] { ops::copy(buffer.bytes.narrow(0, 0, parked.numel()), parked); });
}

void Offload::prefetch(int64_t layer) {
  const auto entry = stored_.extract(layer);
  if (entry.empty()) return;
  const Buffer& buffer = buffers_[layer % 2];
  buffer.stream.run([&] { ops::copy(entry.mapped(), buffer.bytes.narrow(0, 0, entry.mapped().numel())); });
}

void Offload::fetch(int64_t layer) {
  prefetch(layer);
  buffers_[layer % 2].stream.join();
}

}  // namespace finetune
