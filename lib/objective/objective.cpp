#include "objective/objective.h"

#include "objective/next_token.h"
#include "objective/preferences.h"
#include "objective/reinforcement.h"

namespace finetune {

std::unique_ptr<Objective> make_objective(const ObjectiveSetup& setup) {
  if (setup.config.trainer.samples_answers()) return std::make_unique<ReinforcementObjective>(setup);
  if (setup.config.trainer.compares_answers()) return std::make_unique<PreferenceObjective>(setup);
  return std::make_unique<NextTokenObjective>(setup);
}

// A classifier gives every prompt every label, and KTO may give it any other row's answer.
int64_t longest_example(const Config& config, const Architecture& model, const Examples& examples,
                        const Classes& classes) {
  if (config.trainer.samples_answers()) {
    return std::min(longest_row(examples) - 1 + config.generation.max_new_tokens.value(),
                    config.max_length(model.context));
  }
  const bool kto = config.trainer.objective().verdicts();
  if (!kto && classes.empty()) return longest_row(examples);
  size_t prompt = 0;
  size_t answer = 0;
  for (int64_t index = 0; index < examples.size(); ++index) {
    const Question question = question_of(examples[index]);
    prompt = std::max(prompt, question.prompt.size());
    answer = std::max(answer, question.answer.size());
  }
  for (const auto& [label, ids] : classes) answer = std::max(answer, ids.size());
  const auto joined = static_cast<int64_t>(prompt + answer);
  return std::max(longest_row(examples), kto ? std::min(joined, config.max_length(model.context)) : joined);
}

}  // namespace finetune
