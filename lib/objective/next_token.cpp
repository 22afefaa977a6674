#include "objective/next_token.h"

#include <ATen/ops/zeros.h>

#include "kernels/random.h"
#include "objective/classifier.h"
#include "objective/evaluation.h"

namespace finetune {

void NextTokenObjective::look_ahead(int64_t update, std::span<const int64_t> rows) {
  if (std::exchange(prepared_update_, update) != update) prepared_ = setup_.runner.prepare(setup_.training, rows);
}

std::optional<Effort> NextTokenObjective::accumulate(int64_t update, std::span<const int64_t> rows, double loss_scale,
                                                     const Tensor& sums) {
  look_ahead(update, rows);
  const Work& work = prepared_;
  setup_.runner.run(work, PassMode::training_with(kernels::hash_combine(setup_.config.random_seed, update)),
                    NextTokenLoss({sums[0]}, loss_scale / static_cast<double>(work.labels)));
  return Effort{work.rows, work.tokens, work.computed_tokens, work.labels};
}

std::optional<Json> NextTokenObjective::evaluate(const Split& split) {
  enum Sum : int64_t { kLoss, kCorrect, kInterrupted, kCount };
  PassRunner& runner = setup_.runner;
  const Tensor sums = at::zeros({kCount}, runner.model().parameters().options().dtype(at::kDouble));
  MeanLoss mean;
  double correct = 0;
  const bool whole = for_blocks(split, [&](std::span<const int64_t> rows) {
    const Work work = runner.prepare(split.packer, rows);
    sums.zero_();
    runner.run(work, PassMode::evaluation(), NextTokenLoss({sums[kLoss], split.thorough ? sums[kCorrect] : Tensor()}));
    if (runner.interrupted()) sums[kInterrupted].fill_(1);
    runner.group().all_reduce(sums);
    const Tensor host = sums.cpu();
    mean.add(split.packer.examples().tag(rows[0]).dataset, host[kLoss].item<double>(),
             static_cast<double>(work.labels));
    correct += host[kCorrect].item<double>();
    return host[kInterrupted].item<double>() == 0;
  });
  if (!whole) return std::nullopt;

  Json scores = mean.to_json(setup_.config);
  if (split.thorough) {
    scores["perplexity"] = std::exp(scores["loss"].get<double>());
    scores["token_accuracy"] = correct / mean.terms();
  }
  if (setup_.classes.empty()) return scores;
  const std::optional<Json> of_classes = evaluate_classifier(runner, split, setup_.classes);
  if (!of_classes) return std::nullopt;
  scores.update(*of_classes);
  return scores;
}

}  // namespace finetune
