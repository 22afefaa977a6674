#include "data/packing.h"

#include <cmath>
#include <queue>
#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "data/lists.h"

namespace finetune {
namespace {

struct WeighedRows {
  double weight;
  RowList rows;

  auto operator<=>(const WeighedRows&) const = default;
};

// Adds each unit to the lightest bin, heaviest unit first.
std::vector<RowList> balance(std::vector<WeighedRows> units, int64_t bins) {
  std::ranges::sort(units, std::greater<>());
  using Load = std::pair<double, int64_t>;  // and the bin
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (int64_t bin = 0; bin < bins; ++bin) lightest.emplace(0, bin);
  std::vector<RowList> result(bins);
  for (const auto& [weight, rows] : units) {
    const auto [load, bin] = lightest.top();
    lightest.pop();
    extend(result[bin], rows);
    lightest.emplace(load + weight, bin);
  }
  return result;
}

// Cuts the rows in order, minimising the heaviest bin. A bin's first row weighs `whole`, and each later row `added`.
std::vector<RowList> slice(const RowList& rows, const std::vector<double>& whole, const std::vector<double>& added,
                           int64_t bins) {
  const auto within = [&](double limit) {
    std::vector<RowList> result;
    double load = INFINITY;
    for (size_t i = 0; i < rows.size(); ++i) {
      load += added[i];
      if (load > limit) {
        result.emplace_back();
        load = whole[i];
      }
      result.back().push_back(rows[i]);
    }
    return result;
  };
  double high = std::accumulate(whole.begin(), whole.end(), 1.0);
  for (double low = 0; high - low > 1e-3 * high;) {
    const double middle = (low + high) / 2;
    (middle >= std::ranges::max(whole) && std::ssize(within(middle)) <= bins ? high : low) = middle;
  }
  std::vector<RowList> result = within(high);
  result.resize(bins);
  return result;
}

// A shared token has one label, so sharing ends at the first label that is not the token itself.
int64_t tokens_labelled_as_themselves(const Example& example) {
  const auto usual = [](int32_t label, int32_t id) { return label == id || label == kNoLabel; };
  const auto labels = example.labels.subspan(1);
  return 1 + (std::ranges::mismatch(labels, example.input_ids.subspan(1), usual).in1 - labels.begin());
}

}  // namespace

// Under M-RoPE, the tokens of a view that starts at p are at (p, p + line, p + column), and the text goes on at p plus
// the grid's longer side.
void MicroBatch::add_tokens(std::span<const int32_t> row, int64_t begin, int64_t end) {
  const int64_t offset = tokens() - begin;  // from a place in the row to a place in the micro-batch
  for (int64_t position = begin; position < end; ++position) {
    input_ids.push_back(std::max(row[position], 0));
    positions.push_back(position);
  }
  const std::vector<ViewTokens> own = find_views(row.first(end));
  if (own.empty() && position_shifts.empty()) return;

  position_shifts.resize(tokens());
  int64_t shift = 0;
  for (const ViewTokens& view : own) {
    for (int64_t i = 0; view.first >= begin && i < view.count; ++i)
      position_shifts[offset + view.first + i] = {shift - i, shift - i + (i / view.columns),
                                                  shift - i + (i % view.columns)};
    if (view.first >= begin) views.push_back({view.key, offset + view.first, view.count, view.columns});
    shift += std::max(view.columns, view.count / view.columns) - view.count;
    std::fill(position_shifts.begin() + offset + std::max(view.end(), begin), position_shifts.end(),
              std::array{shift, shift, shift});
  }
}

Packer::Packer(const Examples& examples, Sharing sharing, RowCost cost, Readout readout)
    : sharing_(sharing),
      cost_(cost),
      readout_(readout),
      common_(sharing.keys_by_row ? common_prefix_length(examples) : 0),
      prefixes_(
          examples,
          [&](const Example& example) -> int64_t {
            if (std::ssize(example.input_ids) > sharing.longest_row) return 0;
            return sharing.keys_by_row ? common_ : tokens_labelled_as_themselves(example);
          },
          sharing.shortest_prefix) {}

int64_t Packer::tokens(std::span<const int64_t> examples) const {
  int64_t total = 0;
  for (const PrefixNode& node : prefixes_.tree(examples)) total += node.tokens();
  return total;
}

double Packer::cost_of_tokens(int64_t begin, int64_t end) const {
  return static_cast<double>(end - begin) * (1 + (cost_.per_key * static_cast<double>(begin + end) / 2));
}

double Packer::cost(std::span<const int64_t> rows) const {
  double total = 0;
  const RowList members = examples().members(rows);
  for (const PrefixNode& node : prefixes_.tree(members)) total += cost_of_tokens(node.begin, node.end);
  for (const int64_t member : members) total += cost_.per_label * static_cast<double>(count_values(member));
  return total;
}

// Three ways to fill the bins, for the caller to choose from. Single rows balance best. Whole groups repeat no long
// prefix. Slices of the sorted rows cut at most one group for each bin, which suits groups that are few and large.
std::vector<std::vector<RowList>> Packer::partitions(std::span<const int64_t> rows, int64_t bins,
                                                     const Weigh& weigh) const {
  const RowList sorted = prefixes_.sorted(rows);
  const int64_t of_all = prefixes_.shared(sorted.front(), sorted.back());  // which every bin computes
  std::vector<WeighedRows> singles;
  std::vector<double> whole;
  std::vector<double> added;
  for (size_t i = 0; i < sorted.size(); ++i) {
    singles.push_back({weigh(sorted[i], of_all), {sorted[i]}});
    whole.push_back(singles.back().weight);
    added.push_back(i == 0 ? whole[0] : weigh(sorted[i], prefixes_.shared(sorted[i - 1], sorted[i])));
  }
  if (whole == added) return {balance(singles, bins)};

  std::vector<WeighedRows> groups;
  size_t next = 0;
  for (RowList& group : prefixes_.groups(sorted)) {
    double weight = whole[next++];
    for (size_t i = 1; i < group.size(); ++i) weight += added[next++];
    groups.push_back({weight, std::move(group)});
  }
  return {balance(singles, bins), balance(groups, bins), slice(sorted, whole, added, bins)};
}

std::vector<RowList> Packer::deal(std::span<const int64_t> rows, int ranks) const {
  if (ranks == 1) return {RowList(rows.begin(), rows.end())};
  const auto weigh_one = [&](int64_t example, int64_t begin) {
    return cost_of_tokens(begin, std::ssize(examples()[example].input_ids)) +
           (cost_.per_label * static_cast<double>(count_values(example)));
  };
  const auto weigh = [&](int64_t row, int64_t begin) {
    return weigh_one(row, begin) + (examples().is_pair(row) ? weigh_one(row + 1, prefixes_.shared(row, row + 1)) : 0);
  };
  const auto slowest = [&](const std::vector<RowList>& shares) {
    return std::ranges::max(transformed(shares, [&](const RowList& share) { return cost(share); }));
  };
  return std::ranges::min(partitions(rows, ranks, weigh), {}, slowest);
}

// In tokens. Infinite if a micro-batch is empty, or does not fit.
double Packer::cost_of(const std::vector<RowList>& batches, int64_t budget) const {
  double total = 0;
  for (const RowList& batch : batches) {
    const int64_t size = tokens(batch);
    total += size == 0 || size > budget ? INFINITY : static_cast<double>(size) + cost_.per_micro_batch;
  }
  return total;
}

std::vector<RowList> Packer::cut(std::span<const int64_t> rows, int64_t budget, int64_t least) const {
  if (rows.empty()) return {};
  // A unit is a pair that fits, or else one example.
  RowList units(rows.begin(), rows.end());
  std::unordered_set<int64_t> pairs;
  for (const int64_t row : rows) {
    if (splits(row, budget)) {
      units.push_back(row + 1);
    } else if (examples().is_pair(row)) {
      pairs.insert(row);
    }
  }
  const auto beyond = [&](int64_t example, int64_t begin) {
    return static_cast<double>(std::ssize(examples()[example].input_ids) - begin);
  };
  const auto weigh = [&](int64_t unit, int64_t begin) {
    return beyond(unit, begin) + (pairs.contains(unit) ? beyond(unit + 1, prefixes_.shared(unit, unit + 1)) : 0);
  };
  const auto add_rejected = [&](RowList& batch) {
    for (const int64_t chosen : filtered(batch, [&](int64_t unit) { return pairs.contains(unit); }))
      batch.push_back(chosen + 1);
  };

  const int64_t distinct = tokens(examples().members(rows));
  std::vector<RowList> best;
  double best_cost = INFINITY;
  int64_t most = std::ssize(units);
  for (int64_t batches = std::max((distinct + budget - 1) / budget, least);; batches += 1 + (batches / 16)) {
    std::vector<std::vector<RowList>> candidates = partitions(units, std::min(batches, most), weigh);
    for (std::vector<RowList>& cuts : candidates) {
      std::ranges::for_each(cuts, add_rejected);
      const double total = cost_of(cuts, budget);
      if (total >= best_cost) continue;
      if (best.empty()) most = std::min(most, 2 * batches);  // more than enough to keep groups whole
      best = std::move(cuts);
      best_cost = total;
    }
    const double lower_bound =
        static_cast<double>(distinct) + (cost_.per_micro_batch * static_cast<double>(batches + 1));
    if (batches >= most || (!best.empty() && (candidates.size() == 1 || lower_bound >= best_cost))) break;
  }
  ensure(!best.empty(), "the longest row fits a micro-batch");
  return best;
}

// `previous` is the key of the token before, or 0. The kernels mix its bits further.
int64_t Packer::dropout_key(int64_t row, int64_t position, int64_t previous) const {
  if (sharing_.keys_by_row) return position + (position < common_ ? 0 : (row + 1) * (int64_t{1} << 32));
  const uint64_t sum = static_cast<uint64_t>(previous) + static_cast<uint64_t>(examples()[row].input_ids[position]) + 1;
  return static_cast<int64_t>((sum ^ (sum >> 29U)) * 0xD1342543DE82EF95ULL);
}

MicroBatch Packer::pack(std::span<const int64_t> members) const {
  MicroBatch micro_batch;
  std::unordered_map<int64_t, std::vector<int64_t>> labels_of;
  // Adds one label for all of the node's examples that have it.
  const auto add_label = [&](const PrefixNode& node, int64_t token, int64_t position, const auto& has_it) {
    const auto first = std::ranges::find_if(node.rows, has_it);
    if (first == node.rows.end()) return;
    for (const int64_t example : node.rows) {
      if (has_it(example)) labels_of[example].push_back(std::ssize(micro_batch.labels));
    }
    micro_batch.label_tokens.push_back(token);
    micro_batch.labels.push_back(examples()[*first].labels[position]);
    micro_batch.label_counts.push_back(std::ranges::count_if(node.rows, has_it));
  };
  std::vector<int64_t> last_tokens;  // by node
  for (const PrefixNode& node : prefixes_.tree(members)) {
    const int64_t row = node.rows.front();
    int64_t previous = node.parent < 0 ? -1 : last_tokens[node.parent];
    for (int64_t position = node.begin; position < node.end; ++position) {
      if (position > 0 && readout_ == Readout::Labels) {
        add_label(node, previous, position,
                  [&](int64_t each) { return examples()[each].labels[position] != kNoLabel; });
      }
      micro_batch.dropout_keys.push_back(
          dropout_key(row, position, previous < 0 ? 0 : micro_batch.dropout_keys[previous]));
      previous = micro_batch.tokens() + position - node.begin;
    }
    micro_batch.add_tokens(examples()[row].input_ids, node.begin, node.end);
    if (readout_ == Readout::LastToken) {
      add_label(node, previous, node.end - 1,
                [&](int64_t each) { return std::ssize(examples()[each].input_ids) == node.end; });
    }
    micro_batch.token_counts.resize(micro_batch.tokens(), std::ssize(node.rows));
    micro_batch.lengths.push_back(node.tokens());
    micro_batch.parents.push_back(node.parent);
    last_tokens.push_back(previous);
  }
  micro_batch.examples.assign(members.begin(), members.end());
  for (const int64_t example : members) micro_batch.labels_of.push_back(std::move(labels_of[example]));
  if (micro_batch.parents.back() < 0) micro_batch.parents.clear();
  if (std::ranges::max(micro_batch.label_counts) == 1) micro_batch.label_counts.clear();
  if (std::ranges::max(micro_batch.token_counts) == 1) micro_batch.token_counts.clear();
  return micro_batch;
}

}  // namespace finetune
