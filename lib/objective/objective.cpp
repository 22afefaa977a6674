#include "objective/objective.h"

#include "objective/preferences.h"
#include "objective/reinforcement.h"

namespace finetune {
namespace {

struct Factory {
  std::string_view name;
  std::unique_ptr<Objective> (*make)(const ObjectiveSetup&);
};

// One line for each line of kObjectives, in config/traits.h.
constexpr auto kFactories = std::to_array<Factory>({
    {"finetune", make_supervised},
    {"dpo", [](const ObjectiveSetup& setup) { return make_preferences(setup, dpo_loss); }},
    {"simpo", [](const ObjectiveSetup& setup) { return make_preferences(setup, simpo_loss); }},
    {"orpo", [](const ObjectiveSetup& setup) { return make_preferences(setup, orpo_loss); }},
    {"kto", [](const ObjectiveSetup& setup) { return make_preferences(setup, kto_loss); }},
    {"reward", [](const ObjectiveSetup& setup) { return make_preferences(setup, bradley_terry_loss); }},
    {"grpo", make_reinforcement},
    {"ppo", make_reinforcement},
});
static_assert(std::ranges::equal(kFactories, kObjectives, {}, &Factory::name, &ObjectiveTraits::name));

}  // namespace

std::unique_ptr<Objective> make_objective(const ObjectiveSetup& setup) {
  return kFactories.at(static_cast<size_t>(setup.config.trainer.type)).make(setup);
}

// A classifier joins every prompt with every label, and KTO may join a prompt with any other row's answer.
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
