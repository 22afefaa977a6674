#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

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
  struct Arrays {
    std::span<const int64_t> ends;  // [rows]: where each row ends in the other two
    std::span<const int32_t> input_ids;
    std::span<const int32_t> labels;
  };

  Examples() = default;
  // `owner` keeps the arrays alive.
  Examples(Arrays arrays, std::shared_ptr<const void> owner) : arrays_(arrays), owner_(std::move(owner)) {}

  int64_t size() const { return std::ssize(arrays_.ends); }
  int64_t tokens() const { return std::ssize(arrays_.input_ids); }
  Example operator[](int64_t index) const;
  const Arrays& arrays() const { return arrays_; }
  // A hash of the ids and labels in order, whatever file they came from.
  std::string fingerprint() const;

 private:
  Arrays arrays_;
  std::shared_ptr<const void> owner_;
};

class ExamplesBuilder {
 public:
  void add(const Example& example);
  Examples finish() &&;

 private:
  std::vector<int64_t> ends_;
  std::vector<int32_t> input_ids_;
  std::vector<int32_t> labels_;
};

// How many tokens all rows start with, stopping before any position that predicts a label.
int64_t common_prefix_length(const Examples& examples);

int64_t longest_row(const Examples& examples);

template <typename T>
std::string_view bytes_of(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

}  // namespace finetune
