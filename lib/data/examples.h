#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace finetune {

constexpr int32_t kNoLabel = -100;

// One row as the model sees it. Labels are unshifted, and at least one after the first position is not kNoLabel.
struct Example {
  std::span<const int32_t> input_ids;
  std::span<const int32_t> labels;
};

// Tokenised rows, in order. Cheap to copy.
class Examples {
 public:
  int64_t size() const;
  Example operator[](int64_t index) const;
  // A hash of the ids and labels in order, whatever file they came from.
  std::string fingerprint() const;
};

}  // namespace finetune
