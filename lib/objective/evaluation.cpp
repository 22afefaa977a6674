#include "objective/evaluation.h"

#include <ATen/ops/tensor.h>

#include <numeric>

#include "base/log.h"
#include "data/order.h"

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

void require_finite(std::span<const double> outputs) {
  if (std::ranges::all_of(outputs, [](double output) { return std::isfinite(output); })) return;
  throw DivergedError("the model's output is not finite. Try --set trainer.precision=bfloat16, or float32.");
}

std::vector<double> class_probabilities(std::vector<double> log_likelihoods) {
  const double largest = std::ranges::max(log_likelihoods);
  double total = 0;
  for (double& score : log_likelihoods) total += score = std::exp(score - largest);
  for (double& score : log_likelihoods) score /= total;
  return log_likelihoods;
}

std::optional<std::vector<Classification>> classify(MicroBatchRunner& runner, const Packer& packer,
                                                    std::span<const TokenIds> prompts, const Classes& classes) {
  constexpr int64_t kCandidatesAtOnce = 2048;
  std::vector<Classification> results;
  const size_t at_once = kCandidatesAtOnce / classes.size();
  for (size_t first = 0; first < prompts.size(); first += at_once) {
    ExamplesBuilder builder;
    for (const TokenIds& prompt : prompts.subspan(first, std::min(at_once, prompts.size() - first)))
      for (const auto& [label, ids] : classes) add_answered(prompt, ids, builder);
    const Examples candidates = std::move(builder).finish();
    const auto values = runner.score(packer.with(candidates), ascending(candidates.size()), ForwardMode::evaluation());
    if (!values) return std::nullopt;
    for (int64_t candidate = 0; candidate < candidates.size();) {
      std::vector<double> scores(classes.size());
      for (double& score : scores) score = total_of(values->at(candidate++).log_probabilities);
      require_finite(scores);
      Classification& result = results.emplace_back();
      result.label = std::next(classes.begin(), std::ranges::max_element(scores) - scores.begin())->first;
      auto label = classes.begin();
      for (const double probability : class_probabilities(scores)) result.probabilities[label++->first] = probability;
    }
  }
  return results;
}

void ScoringModel::add_rewards(const Packer& packer, std::span<const int64_t> rows, std::vector<double>& scores) {
  const ValuesByExample values = runner.score(packer, rows, ForwardMode::evaluation()).value();
  for (const auto& [example, own] : values) scores.push_back(own.scalars.front());
}

constexpr std::string_view kSumsPrefix = "reference_scores/";

std::optional<ValuesByExample> Reference::score(const Packer& packer, std::span<const int64_t> rows, ForwardMode mode,
                                                double temperature) {
  if (rows.empty()) return ValuesByExample();
  runner_.model().swap_parameters(adapter_);
  std::optional<ValuesByExample> values = runner_.score(packer, rows, mode, temperature);
  runner_.model().swap_parameters(adapter_);
  return values;
}

const std::vector<double>* Reference::sums(const std::string& name, const Packer& packer, std::span<const int64_t> rows,
                                           ForwardMode mode) {
  std::vector<double>& known = sums_[name];
  if (std::ssize(known) != packer.examples().size()) known.assign(packer.examples().size(), NAN);
  RowList fresh;
  std::ranges::copy_if(rows, std::back_inserter(fresh), [&](int64_t row) { return std::isnan(known[row]); });
  const std::optional<ValuesByExample> values = score(packer, fresh, mode);
  if (!values) return nullptr;
  for (const auto& [example, own] : *values) known[example] = total_of(own.log_probabilities);
  return &known;
}

NamedTensors Reference::state() const {
  NamedTensors tensors;
  for (const auto& [name, known] : sums_) tensors[std::string(kSumsPrefix) + name] = at::tensor(known, at::kDouble);
  return tensors;
}

void Reference::restore(const SafetensorsFile* file) {
  decltype(sums_) stored;
  for (const auto& [key, tensor] : file != nullptr ? file->tensors() : NamedTensors()) {
    if (!key.starts_with(kSumsPrefix)) continue;
    const Tensor aligned = tensor.clone();
    stored[key.substr(kSumsPrefix.size())].assign(aligned.data_ptr<double>(),
                                                  aligned.data_ptr<double>() + aligned.numel());
  }
  sums_ = runner_.group().broadcast(stored);
}

}  // namespace finetune
