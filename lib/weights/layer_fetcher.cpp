#include "weights/layer_fetcher.h"

namespace finetune {

LayerFetcher::Sizes LayerFetcher::measure(const ModelSetup& setup, std::span<const int64_t> layer_sizes) {
  Sizes sizes;
  for (int64_t layer = setup.layers.first; const int64_t size : layer_sizes) {
    const bool streams = setup.streams(layer++);
    if (streams) sizes.streamed += size / setup.shards;
    if (streams || setup.shards > 1) sizes.buffers = std::max(sizes.buffers, 2 * size);
  }
  return sizes;
}

LayerFetcher::LayerFetcher(const ModelSetup& setup, std::vector<int64_t> layer_sizes, const BaseArenas& arenas,
                           Group* group)
    : setup_(setup), group_(group), sizes_(std::move(layer_sizes)) {
  const Tensor buffers = arenas.buffers.take({2, measure(setup, sizes_).buffers / 2}, at::kByte);
  while (setup.fetches_layers() && buffers_.size() < 2) buffers_.push_back({ops::SideStream(buffers.device())});
  int fetched = 0;
  for (int64_t layer = setup.layers.first; const int64_t size : sizes_) {
    const bool streams = setup.streams(layer++);
    const Tensor own = (streams ? arenas.host : arenas.device).take({size / setup.shards}, at::kByte);
    const int buffer = streams || setup.shards > 1 ? fetched++ % 2 : -1;
    layers_.push_back({own, buffer < 0 ? own : buffers[buffer].narrow(0, 0, size), buffer});
  }
}

ops::RowRange LayerFetcher::own_part(int64_t layer) const {
  const int64_t size = held(layer).own.numel();
  return {size * setup_.shard, size};
}

void LayerFetcher::store(int64_t layer) const {
  if (held(layer).buffer >= 0) ops::copy(own_part(layer)(held(layer).whole), held(layer).own);
}

void LayerFetcher::await(int64_t layer) {
  if (held(layer).buffer < 0) return;
  fetch(layer);
  if (const Group::Wait wait = std::exchange(buffers_[held(layer).buffer].wait, {})) wait();
}

void LayerFetcher::prefetch(int64_t layer, ops::Direction direction) {
  const int64_t step = direction == ops::Direction::Forward ? 1 : -1;
  for (size_t started = 0; started < buffers_.size() && setup_.layers.contains(layer); layer += step) {
    if (held(layer).buffer < 0) continue;
    fetch(layer);
    ++started;
  }
}

// A streamed shard is copied to its own place in the buffer, and the other shards are gathered around that place.
void LayerFetcher::fetch(int64_t layer) {
  const Held& source = held(layer);
  Buffer& buffer = buffers_[source.buffer];
  if (std::exchange(buffer.layer, layer) == layer || source.whole.is_meta()) return;
  if (buffer.wait) buffer.wait();
  if (!setup_.streams(layer)) {
    buffer.wait = group_->all_gather(source.whole, source.own);
    return;
  }
  buffer.stream.run([&] {
    const Tensor part = own_part(layer)(source.whole);
    ops::copy(source.own, part);
    buffer.wait = setup_.shards > 1 ? group_->all_gather(source.whole, part) : [&buffer] { buffer.stream.join(); };
  });
}

}  // namespace finetune
