#pragma once

#include <cstdint>

// Counter-based random numbers: pure functions of their keys, the same on the host and on the device.
// The functions are constexpr so that both host and device code can call them.
namespace finetune::kernels {

// Mixes a number into a key with SplitMix64's finaliser.
constexpr uint64_t hash_combine(uint64_t key, uint64_t number) {
  uint64_t bits = key + ((number + 1) * 0x9E3779B97F4A7C15ULL);
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31U);
}

// Uniform in [-1, 1).
constexpr float signed_uniform(uint64_t bits) { return static_cast<float>(static_cast<int32_t>(bits)) * 0x1p-31F; }

// Uniform in (0, 1).
constexpr double unit_uniform(uint64_t bits) { return (static_cast<double>(bits >> 12U) + 0.5) * 0x1p-52; }

// Dropout for one module in one step. Each token has a key, so its mask does not depend on how rows are packed.
struct DropoutMask {
  const int64_t* token_keys = nullptr;
  uint64_t seed = 0;
  float probability = 0;

  constexpr uint64_t row_key(int64_t token) const { return hash_combine(seed, token_keys[token]); }

  // One 64-bit draw serves four channels. A channel is dropped if its 16 bits are below this threshold.
  constexpr uint32_t threshold() const { return static_cast<uint32_t>(probability * 65536); }
  // The factor for the channels that are kept.
  constexpr float scale() const { return 1 / (1 - probability); }

  constexpr float factor(uint64_t row, uint32_t channel) const {
    const auto draw = static_cast<uint32_t>(hash_combine(row, channel / 4) >> (channel % 4 * 16)) & 0xFFFFU;
    return draw < threshold() ? 0 : scale();
  }
};

}  // namespace finetune::kernels
