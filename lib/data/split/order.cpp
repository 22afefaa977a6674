#include "data/split/order.h"

#include <bit>
#include <numeric>

#include "base/error.h"

namespace finetune {

std::vector<int64_t> ascending(int64_t size) {
  std::vector<int64_t> values(size);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

std::vector<int64_t> RandomState::permutation(int64_t size) { return shuffled(ascending(size)); }

std::vector<int64_t> RandomState::shuffled(std::vector<int64_t> values) {
  ensure(values.size() <= UINT32_MAX, "a row's index fits 32 bits");
  for (size_t left = values.size(); left > 1; --left) std::swap(values[left - 1], values[up_to(left - 1)]);
  return values;
}

// By masking and rejecting, as NumPy does; the standard's distributions draw differently.
uint32_t RandomState::up_to(uint32_t largest) {
  const uint32_t mask = UINT32_MAX >> std::countl_zero(largest);
  while (true) {
    const uint32_t value = engine_() & mask;
    if (value <= largest) return value;
  }
}

}  // namespace finetune
