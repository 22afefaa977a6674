#include "objective/classifier.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "data/split/order.h"
#include "objective/evaluation.h"

namespace finetune {
namespace {

constexpr int64_t kCandidatesAtOnce = 2048;

using Confusion = std::map<std::string, std::map<std::string, int64_t>>;

// `first` is the example of the first class.
Classification normalise(const ValuesByExample& values, int64_t first, const Classes& classes) {
  std::vector<double> scores(classes.size());
  for (double& score : scores) {
    score = total_of(values.at(first++).log_probabilities);
    if (!std::isfinite(score)) {
      throw DivergedError("the model's output is not finite. Try --set trainer.precision=bfloat16, or float32.");
    }
  }
  Classification result{std::next(classes.begin(), std::ranges::max_element(scores) - scores.begin())->first};
  auto label = classes.begin();
  for (const double probability : class_probabilities(scores)) result.probabilities[label++->first] = probability;
  return result;
}

// As in scikit-learn: the macro mean is over the labels that are true or predicted somewhere, and 0 / 0 is 0.
Json summarise(const Confusion& confusion) {
  const auto ratio = [](double part, double whole) { return whole > 0 ? part / whole : 0; };
  std::map<std::string, double> predicted;
  for (const auto& [truth, row] : confusion) {
    for (const auto& [label, count] : row) predicted[label] += static_cast<double>(count);
  }
  Json scores = {{"confusion", confusion}};
  double rows = 0;
  double right = 0;
  double f1_sum = 0;
  double present = 0;
  for (const auto& [label, row] : confusion) {
    double actual = 0;
    for (const auto& [other, count] : row) actual += static_cast<double>(count);
    const auto hits = static_cast<double>(row.contains(label) ? row.at(label) : 0);
    const double f1 = ratio(2 * hits, actual + predicted[label]);
    scores["precision"][label] = ratio(hits, predicted[label]);
    scores["recall"][label] = ratio(hits, actual);
    scores["f1"][label] = f1;
    rows += actual;
    right += hits;
    f1_sum += f1;
    present += actual + predicted[label] > 0 ? 1 : 0;
  }
  scores["accuracy"] = right / rows;
  scores["f1_macro"] = f1_sum / present;
  return scores;
}

}  // namespace

std::vector<double> class_probabilities(std::vector<double> log_likelihoods) {
  const double largest = std::ranges::max(log_likelihoods);
  double total = 0;
  for (double& score : log_likelihoods) total += score = std::exp(score - largest);
  for (double& score : log_likelihoods) score /= total;
  return log_likelihoods;
}

std::optional<std::vector<Classification>> classify(PassRunner& runner, const Packer& packer,
                                                    std::span<const TokenIds> prompts, const Classes& classes) {
  std::vector<Classification> results;
  const size_t at_once = kCandidatesAtOnce / classes.size();
  for (size_t first = 0; first < prompts.size(); first += at_once) {
    ExamplesBuilder builder;
    for (const TokenIds& prompt : prompts.subspan(first, std::min(at_once, prompts.size() - first))) {
      for (const auto& [label, ids] : classes) add_answered(prompt, ids, builder);
    }
    const Examples candidates = std::move(builder).finish();
    const auto values = runner.score(packer.with(candidates), ascending(candidates.size()), PassMode::evaluation());
    if (!values) return std::nullopt;
    for (int64_t start = 0; start < candidates.size(); start += std::ssize(classes)) {
      results.push_back(normalise(*values, start, classes));
    }
  }
  return results;
}

std::optional<Json> evaluate_classifier(PassRunner& runner, const Split& split, const Classes& classes) {
  const Examples& examples = split.packer.examples();
  Confusion confusion;
  for (const auto& [label, ids] : classes) confusion.try_emplace(label);

  const bool whole = for_blocks(split, [&](std::span<const int64_t> rows) {
    std::vector<TokenIds> prompts;
    for (const int64_t row : rows) prompts.push_back(question_of(examples[row]).prompt);
    const auto results = classify(runner, split.packer, prompts, classes);
    for (size_t i = 0; results && i < rows.size(); ++i) {
      ++confusion[std::string(examples.tag(rows[i]).text)][(*results)[i].label];
    }
    return results.has_value();
  });
  return whole ? std::optional(summarise(confusion)) : std::nullopt;
}

}  // namespace finetune
