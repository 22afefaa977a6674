#include "objective/evaluation.h"

#include <numeric>

#include "base/progress.h"

namespace finetune {

bool for_blocks(const Split& split, const std::function<bool(std::span<const int64_t>)>& body) {
  const size_t most = split.thorough ? 256 : 4096;
  std::optional<ProgressBar> progress;
  if (split.thorough) progress.emplace("scoring the " + split.name, std::ssize(split.rows));
  const auto dataset_of = [&](size_t index) { return split.packer.examples().tag(split.rows[index]).dataset; };
  for (size_t first = 0, end = 0; first < split.rows.size(); first = end) {
    while (end < split.rows.size() && end - first < most && dataset_of(end) == dataset_of(first)) ++end;
    if (!body(std::span(split.rows).subspan(first, end - first))) return false;
    if (progress) progress->update(static_cast<int64_t>(end));
  }
  return true;
}

void MeanLoss::add(int32_t dataset, double sum, double terms) {
  by_dataset_[dataset].first += sum;
  by_dataset_[dataset].second += terms;
}

double MeanLoss::terms() const {
  double total = 0;
  for (const auto& [dataset, own] : by_dataset_) total += own.second;
  return total;
}

Json MeanLoss::to_json(const Config& config) const {
  Json result;
  double total = 0;
  for (const auto& [dataset, own] : by_dataset_) {
    total += own.first;
    if (dataset > 0) result["datasets"][config.datasets.at(dataset - 1).name] = own.first / own.second;
  }
  result["loss"] = total / terms();
  return result;
}

void add_answered(std::span<const int32_t> prompt, std::span<const int32_t> answer, ExamplesBuilder& examples,
                  int64_t max_length) {
  answer = answer.first(std::min(std::ssize(answer), max_length - std::ssize(prompt)));
  TokenIds ids(prompt.begin(), prompt.end());
  TokenIds labels(prompt.size(), kNoLabel);
  ids.insert(ids.end(), answer.begin(), answer.end());
  labels.insert(labels.end(), answer.begin(), answer.end());
  examples.add({ids, labels});
}

double total_of(const std::vector<float>& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

}  // namespace finetune
