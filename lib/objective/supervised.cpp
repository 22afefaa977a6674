#include <ATen/ops/zeros.h>

#include "kernels/random.h"
#include "objective/evaluation.h"

namespace finetune {
namespace {

// By the true label and then the predicted label. Every class has a row, which holds only the counts above 0.
using Confusion = std::map<std::string, std::map<std::string, int64_t>>;

// As in scikit-learn: the macro mean is over the labels that are true or predicted somewhere, and 0 / 0 is 0.
Json class_metrics(const Confusion& confusion) {
  const auto ratio = [](double part, double whole) { return whole > 0 ? part / whole : 0; };
  std::map<std::string, double> predicted;
  for (const auto& [truth, row] : confusion)
    for (const auto& [label, count] : row) predicted[label] += static_cast<double>(count);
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

class SupervisedObjective final : public Objective {
 public:
  explicit SupervisedObjective(ObjectiveSetup setup) : setup_(std::move(setup)) {}

  void look_ahead(int64_t step, std::span<const int64_t> rows) override {
    if (std::exchange(prepared_step_, step) != step) work_ = setup_.runner.prepare(setup_.training, rows);
  }

  std::optional<Effort> accumulate(int64_t step, std::span<const int64_t> rows, double loss_scale,
                                   const Tensor& sums) override {
    look_ahead(step, rows);
    setup_.runner.run(work_, ForwardMode::training_with(kernels::hash_combine(setup_.config.random_seed, step)),
                      NextTokenLoss({sums[0]}, loss_scale / static_cast<double>(work_.labels)));
    return Effort{work_.rows, work_.tokens, work_.computed_tokens, work_.labels};
  }

  std::optional<Json> evaluate(const Split& split) override {
    enum Sum : int64_t { kLoss, kCorrect, kInterrupted, kCount };
    MicroBatchRunner& runner = setup_.runner;
    const Tensor sums = at::zeros({kCount}, runner.model().parameters().options().dtype(at::kDouble));
    MeanLoss mean;
    double correct = 0;
    const bool finished = for_blocks(split, [&](std::span<const int64_t> rows) {
      const Work work = runner.prepare(split.packer, rows);
      sums.zero_();
      runner.run(work, ForwardMode::evaluation(),
                 NextTokenLoss({sums[kLoss], split.thorough ? sums[kCorrect] : Tensor()}));
      if (runner.interrupted()) sums[kInterrupted].fill_(1);
      runner.group().all_reduce(sums);
      const Tensor host = sums.cpu();
      mean.add(split.packer.examples().tag(rows[0]).dataset, host[kLoss].item<double>(),
               static_cast<double>(work.labels));
      correct += host[kCorrect].item<double>();
      return host[kInterrupted].item<double>() == 0;
    });
    if (!finished) return std::nullopt;

    Json scores = mean.to_json(setup_.config);
    if (split.thorough) {
      scores["perplexity"] = std::exp(scores["loss"].get<double>());
      scores["token_accuracy"] = correct / mean.terms();
    }
    if (setup_.classes.empty()) return scores;
    const std::optional<Confusion> confusion = confusion_on(split);
    if (!confusion) return std::nullopt;
    scores.update(class_metrics(*confusion));
    return scores;
  }

 private:
  std::optional<Confusion> confusion_on(const Split& split) {
    const Examples& examples = split.packer.examples();
    Confusion confusion;
    for (const auto& [label, ids] : setup_.classes) confusion.try_emplace(label);
    const bool finished = for_blocks(split, [&](std::span<const int64_t> rows) {
      std::vector<TokenIds> prompts;
      for (const int64_t row : rows) prompts.push_back(question_of(examples[row]).prompt);
      const auto results = classify(setup_.runner, split.packer, prompts, setup_.classes);
      for (size_t i = 0; results && i < rows.size(); ++i)
        ++confusion[std::string(examples.tag(rows[i]).text)][(*results)[i].label];
      return results.has_value();
    });
    return finished ? std::optional(confusion) : std::nullopt;
  }

  ObjectiveSetup setup_;
  int64_t prepared_step_ = -1;
  Work work_;
};

}  // namespace

std::unique_ptr<Objective> make_supervised(const ObjectiveSetup& setup) {
  return std::make_unique<SupervisedObjective>(setup);
}

}  // namespace finetune
