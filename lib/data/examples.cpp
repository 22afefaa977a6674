#include "data/examples.h"

#include <algorithm>

#include "base/error.h"
#include "base/sha256.h"
#include "data/lists.h"

namespace finetune {

Example Examples::operator[](int64_t index) const {
  ensure(index >= 0 && index < size(), "an example's index is in range");
  const int64_t start = index == 0 ? 0 : arrays_.ends[index - 1];
  const int64_t length = arrays_.ends[index] - start;
  return {arrays_.input_ids.subspan(start, length), arrays_.labels.subspan(start, length)};
}

Tag Examples::tag(int64_t index) const {
  RowOrigin origin;
  if (!arrays_.origins.empty() && arrays_.origins[index].line > 0) {
    const auto [name, line, in_file] = arrays_.origins[index];
    const std::string_view file = &arrays_.names[name];
    origin = {file, &arrays_.names[name + file.size() + 1], line, in_file};
  }
  if (arrays_.tags.empty()) return {.row_hash = arrays_.row_hashes[index], .origin = origin};
  const int64_t start = index == 0 ? 0 : arrays_.tags[index - 1].text_end;
  const auto [end, role, dataset] = arrays_.tags[index];
  return {role, dataset, bytes_of(arrays_.texts.subspan(start, end - start)), arrays_.row_hashes[index], origin};
}

RowList Examples::rows() const {
  RowList rows;
  for (int64_t index = 0; index < size(); index += is_pair(index) ? 2 : 1) rows.push_back(index);
  return rows;
}

RowList Examples::members(std::span<const int64_t> rows) const {
  RowList members;
  for (const int64_t row : rows) {
    members.push_back(row);
    if (is_pair(row)) members.push_back(row + 1);
  }
  return members;
}

Examples Examples::select(std::span<const int64_t> rows) const {
  ExamplesBuilder selected;
  for (const int64_t index : members(rows)) selected.add((*this)[index], tag(index));
  return std::move(selected).finish();
}

Examples Examples::first_rows(std::optional<int64_t> limit) const {
  const RowList all = rows();
  return limit.value_or(INT64_MAX) >= std::ssize(all) ? *this : select(std::span(all).first(limit.value_or(0)));
}

std::string Examples::fingerprint() const {
  Sha256 hash;
  hash.add(fmt::format("{} rows\n", size())).add(bytes_of(arrays_.ends));
  hash.add(bytes_of(arrays_.input_ids)).add(bytes_of(arrays_.labels));
  return hash.add(bytes_of(arrays_.tags)).add(bytes_of(arrays_.texts)).finish();
}

void ExamplesBuilder::add(const Example& example, const Tag& tag) {
  ensure(example.input_ids.size() == example.labels.size(), "each token has a label");
  extend(input_ids_, example.input_ids);
  extend(labels_, example.labels);
  ends_.push_back(std::ssize(input_ids_));
  row_hashes_.push_back(tag.row_hash);
  const auto& [file, unit, line, index] = tag.origin;
  if (line > 0 && !name_starts_.contains(file)) {
    name_starts_.emplace(file, std::ssize(names_));
    names_ += fmt::format("{0}{2}{1}{2}", file, unit, '\0');
  }
  if (line > 0 || !origins_.empty()) origins_.resize(ends_.size());
  if (line > 0) origins_.back() = {name_starts_.find(file)->second, line, index};
  if (tags_.empty() && tag.role == Role::Answer && tag.dataset == 0 && tag.text.empty()) return;
  texts_ += tag.text;
  tags_.resize(ends_.size());
  tags_.back() = {std::ssize(texts_), tag.role, tag.dataset};
}

Examples ExamplesBuilder::finish() && {
  const auto owner = std::make_shared<const ExamplesBuilder>(std::move(*this));
  return {{owner->ends_, owner->row_hashes_, owner->input_ids_, owner->labels_, owner->tags_, owner->origins_,
           owner->texts_, owner->names_},
          owner};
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

int64_t count_labels(const Example& example) {
  return std::ranges::count_if(example.labels.subspan(1), [](int32_t label) { return label != kNoLabel; });
}

int64_t longest_row(const Examples& examples) {
  int64_t longest = 0;
  for (int64_t i = 0; i < examples.size(); ++i) longest = std::max(longest, std::ssize(examples[i].input_ids));
  return longest;
}

}  // namespace finetune
