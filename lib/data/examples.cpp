#include "data/examples.h"

#include <algorithm>

#include "base/error.h"
#include "base/sha256.h"

namespace finetune {

Example Examples::operator[](int64_t index) const {
  ensure(index >= 0 && index < size(), "an example's index is in range");
  const int64_t start = index == 0 ? 0 : arrays_.ends[index - 1];
  const int64_t length = arrays_.ends[index] - start;
  return {arrays_.input_ids.subspan(start, length), arrays_.labels.subspan(start, length)};
}

std::string Examples::fingerprint() const {
  Sha256 hash;
  hash.add(fmt::format("{} rows\n", size())).add(bytes_of(arrays_.ends));
  return hash.add(bytes_of(arrays_.input_ids)).add(bytes_of(arrays_.labels)).finish();
}

void ExamplesBuilder::add(const Example& example) {
  ensure(example.input_ids.size() == example.labels.size(), "each token has a label");
  input_ids_.insert(input_ids_.end(), example.input_ids.begin(), example.input_ids.end());
  labels_.insert(labels_.end(), example.labels.begin(), example.labels.end());
  ends_.push_back(std::ssize(input_ids_));
}

Examples ExamplesBuilder::finish() && {
  const auto owner = std::make_shared<const ExamplesBuilder>(std::move(*this));
  return {{owner->ends_, owner->input_ids_, owner->labels_}, owner};
}

int64_t common_prefix_length(const Examples& examples) {
  if (examples.size() == 0) return 0;
  const std::span<const int32_t> first = examples[0].input_ids;
  size_t limit = first.size();
  for (int64_t index = 0; index < examples.size(); ++index) {
    const auto [ids, labels] = examples[index];
    size_t length = 0;
    while (length < limit && length + 1 < ids.size() && ids[length] == first[length] && labels[length] == kNoLabel &&
           labels[length + 1] == kNoLabel) {
      ++length;
    }
    limit = length;
  }
  return static_cast<int64_t>(limit);
}

int64_t longest_row(const Examples& examples) {
  int64_t longest = 0;
  for (int64_t index = 0; index < examples.size(); ++index) {
    longest = std::max<int64_t>(longest, std::ssize(examples[index].input_ids));
  }
  return longest;
}

}  // namespace finetune
