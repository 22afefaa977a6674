#include "generate/kv_cache.h"

#include <ATen/ops/zeros.h>

#include <numeric>

namespace finetune {

KvCache::KvCache(const ModelSetup& setup, const CacheSize& size, const Tensor& bytes)
    : size_(size),
      layers_(bytes.view(setup.dtype).view({setup.layers.size(), size.places, 2 * setup.attention.kv_width()})),
      table_(at::zeros({size.slots * size.capacity}, bytes.options().dtype(at::kLong))),
      slots_(size.slots),
      users_(size.places),
      free_(size.places) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

void KvCache::open(int64_t slot, int64_t length, int64_t donor, int64_t shared) {
  ensure(length <= size_.capacity && length - shared <= unreserved(), "a sequence has room in the cache");
  slots_[slot].length = length;
  reserved_ += length - shared;
  if (shared == 0) return;
  slots_[slot].places.assign(slots_[donor].places.begin(), slots_[donor].places.begin() + shared);
  for (const int64_t place : slots_[slot].places) ++users_[place];
  table_.narrow(0, entry(slot, 0), shared).copy_(table_.narrow(0, entry(donor, 0), shared));
}

void KvCache::close(int64_t slot) {
  Slot own = std::exchange(slots_[slot], {});
  reserved_ -= own.length - std::ssize(own.places);
  std::ranges::reverse(own.places);  // so that they are taken again in order
  for (const int64_t place : own.places) {
    if (--users_[place] == 0) free_.push_back(place);
  }
}

int64_t KvCache::place(int64_t slot, int64_t position) {
  std::vector<int64_t>& places = slots_[slot].places;
  if (position == std::ssize(places)) {
    ensure(position < slots_[slot].length, "a sequence stays within its length");
    users_[places.emplace_back(free_.back())] = 1;
    free_.pop_back();
    --reserved_;
  }
  return places.at(position);
}

}  // namespace finetune
