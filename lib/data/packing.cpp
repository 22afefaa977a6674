#include "data/packing.h"

#include <algorithm>
#include <functional>
#include <queue>

#include "base/error.h"

namespace finetune {
namespace {

// Sharing costs a copy of the keys and the fastest attention, so it must save at least this part of the tokens.
constexpr double kLeastSharedFraction = 0.04;

// The heaviest row first, each to the lightest bin.
std::vector<RowList> balance(std::span<const int64_t> rows, int64_t bins, const std::function<double(int64_t)>& weigh) {
  std::vector<std::pair<double, int64_t>> weighed;
  for (const int64_t row : rows) weighed.emplace_back(weigh(row), row);
  std::ranges::sort(weighed, std::greater<>());

  using Load = std::pair<double, int64_t>;  // and the bin
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (int64_t bin = 0; bin < bins; ++bin) lightest.emplace(0, bin);
  std::vector<RowList> result(bins);
  for (const auto& [weight, row] : weighed) {
    const auto [load, bin] = lightest.top();
    lightest.pop();
    result[bin].push_back(row);
    lightest.emplace(load + weight, bin);
  }
  return result;
}

}  // namespace

int64_t count_labels(const Example& example) {
  return std::ranges::count_if(example.labels.subspan(1), [](int32_t label) { return label != kNoLabel; });
}

Packer::Packer(Examples examples, bool share_prefix, RowCost cost)
    : examples_(std::move(examples)), cost_(cost), common_(common_prefix_length(examples_)) {
  const auto saved = static_cast<double>(common_ * examples_.size());
  shared_ = share_prefix && saved >= kLeastSharedFraction * static_cast<double>(examples_.tokens()) ? common_ : 0;
}

double Packer::cost(int64_t row) const {
  const auto tokens = static_cast<double>(own_tokens(row));
  const double keys = static_cast<double>(shared_) + (tokens / 2);
  return (tokens * (1 + (cost_.per_key * keys))) +
         (cost_.per_label * static_cast<double>(count_labels(examples_[row])));
}

std::vector<RowList> Packer::deal(std::span<const int64_t> rows, int ranks) const {
  return balance(rows, ranks, [&](int64_t row) { return cost(row); });
}

std::vector<RowList> Packer::cut(std::span<const int64_t> rows, int64_t budget, int64_t least) const {
  const int64_t room = budget - shared_;
  const auto tokens_of = [&](std::span<const int64_t> some) {
    int64_t total = 0;
    for (const int64_t row : some) total += own_tokens(row);
    return total;
  };
  const int64_t count = std::ssize(rows);
  for (int64_t passes = std::max((tokens_of(rows) + room - 1) / room, least);; passes += 1 + (passes / 16)) {
    auto cuts =
        balance(rows, std::min(passes, count), [&](int64_t row) { return static_cast<double>(own_tokens(row)); });
    if (std::ranges::all_of(cuts, [&](const RowList& pass) { return tokens_of(pass) <= room; })) return cuts;
    ensure(passes < count, "the longest row fits a pass");
  }
}

Pass Packer::pack(std::span<const int64_t> rows) const {
  Pass pass{.prefix = shared_};
  const auto add = [&](int64_t row, int64_t begin, int64_t end) {
    const Example example = examples_[row];
    for (int64_t position = begin; position < end; ++position) {
      if (position + 1 < std::ssize(example.labels) && example.labels[position + 1] != kNoLabel) {
        pass.label_tokens.push_back(pass.tokens());
        pass.labels.push_back(example.labels[position + 1]);
      }
      pass.input_ids.push_back(example.input_ids[position]);
      pass.positions.push_back(position);
      // The common prefix is keyed by position alone, shared or not, so that sharing it changes nothing.
      pass.dropout_keys.push_back(position + (position < common_ ? 0 : (row + 1) * (int64_t{1} << 32)));
    }
  };
  add(rows.front(), 0, shared_);
  for (const int64_t row : rows) {
    pass.lengths.push_back(own_tokens(row));
    add(row, shared_, shared_ + own_tokens(row));
  }
  return pass;
}

}  // namespace finetune
