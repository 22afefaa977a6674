#pragma once

#include <cstdint>
#include <random>
#include <vector>

namespace finetune {

// 0 to size - 1.
std::vector<int64_t> ascending(int64_t size);

// NumPy's RandomState, which orders and splits rows in Ludwig: the same seed picks the same rows here.
class RandomState {
 public:
  explicit RandomState(int64_t seed) : engine_(static_cast<uint32_t>(seed)) {}

  std::vector<int64_t> permutation(int64_t size);
  std::vector<int64_t> shuffled(std::vector<int64_t> values);

 private:
  uint32_t up_to(uint32_t largest);

  std::mt19937 engine_;
};

}  // namespace finetune
