#include "evaluate/scoring.h"

#include "engine/setup.h"
#include "objective/evaluation.h"

namespace finetune {

Classifier::Classifier(const TrainedRun& run, Variant variant, const Placement& place, int64_t longest_prompt,
                       BaseCache& bases)
    : classes_(run.classes()),
      loaded_(run, variant, place, longest_prompt + longest_class(classes_), bases),
      runner_(loaded_.model(), *place.group, loaded_.plan(), [] { return false; }) {}

std::vector<Classification> Classifier::operator()(std::span<const TokenIds> prompts) {
  return classify(runner_, packer_for({}, loaded_.config(), loaded_.model().setup()), prompts, classes_).value();
}

std::vector<double> reward_scores(const TrainedRun& run, const Examples& examples, const Placement& place,
                                  BaseCache& bases) {
  LoadedModel loaded(run, Variant::Tuned, place, longest_row(examples), bases);
  PassRunner runner(loaded.model(), *place.group, loaded.plan(), [] { return false; });
  const Packer packer = packer_for(examples, loaded.config(), loaded.model().setup());
  std::vector<double> scores;
  for_blocks({"answers", packer, examples.rows(), /*thorough=*/true}, [&](std::span<const int64_t> rows) {
    const ValuesByExample values = runner.score(packer, rows, PassMode::evaluation()).value();
    for (const auto& [example, own] : values) scores.push_back(own.scalars.front());
    return true;
  });
  if (!std::ranges::all_of(scores, [](double score) { return std::isfinite(score); })) {
    throw DivergedError("the model's output is not finite. Try --set trainer.precision=bfloat16, or float32.");
  }
  return scores;
}

}  // namespace finetune
