#include "objective/reward_model.h"

#include "data/split/order.h"
#include "engine/setup.h"
#include "text/prompt_template.h"

namespace finetune {
namespace {

Config for_single_answers(Config config, int64_t longest_row) {
  config.trainer.preference.rejected_column.clear();
  std::optional<int64_t>& cap = config.preprocessing.global_max_sequence_length;
  cap = std::min(cap.value_or(longest_row), longest_row);
  return config;
}

Config with_conversation_columns(Config config) {
  if (config.prompt.chat && !config.prompt.chat->user) {
    config.prompt.chat->column = "prompt";
    config.prompt.chat->completion_column = "chosen";
  }
  return config;
}

}  // namespace

TrainedRun RewardModel::open(const std::string& path) {
  TrainedRun run(path, {});
  if (run.config().trainer.objective().reward_model()) return run;
  throw ConfigError("trainer.rewards: {} is not a reward model. Train one with `trainer.type: reward`.", path);
}

RewardModel::RewardModel(const TrainedRun& run, const Placement& place, int64_t longest_row, BaseCache& bases)
    : config_(for_single_answers(run.config(), longest_row)),
      as_conversations_(with_conversation_columns(config_)),
      text_(run.text()),
      prompter_(config_, text_),
      of_conversations_(as_conversations_, text_),
      loaded_(run, Variant::Tuned, place, longest_row, bases),
      runner_(loaded_.model(), *place.group, loaded_.plan(), [] { return false; }) {}

// The row's own columns are used where the reward run has them too. Else its input is the prompt.
TokenIds RewardModel::encode(const PromptRow& row, const std::string& prompt, const std::string& response) const {
  constexpr const char* kName = "a row for the reward model";
  const std::optional<ChatConfig>& chat = config_.prompt.chat;
  const OrderedJson answer = {{"role", "assistant"}, {"content", response}};
  if (chat && !chat->user) {
    const OrderedJson asked = row.cells.value("prompt", OrderedJson(prompt));
    return of_conversations_.with_answer({{"prompt", row.turns.is_null() ? asked : row.turns}, {"chosen", answer}},
                                         kName);
  }
  OrderedJson cells = row.cells;
  const std::string input = prompter_.text_column();
  if (!cells.contains(input) || cells[input].is_structured())
    cells[input] = row.turns.is_null() ? OrderedJson(prompt) : row.turns.back()["content"];
  const bool templated = chat && chat->assistant;
  cells[templated ? PromptTemplate(chat->assistant, std::nullopt, "").columns().front()
                  : config_.output_feature.value().column] = response;
  return encode(cells, kName);
}

std::vector<double> RewardModel::score(std::span<const TokenIds> rows) {
  ExamplesBuilder examples;
  for (const TokenIds& ids : rows) examples.add({ids, ids});
  const Packer packer = packer_for(std::move(examples).finish(), loaded_.config(), loaded_.model().setup());
  const ValuesByExample values = runner_.score(packer, ascending(std::ssize(rows)), PassMode::evaluation()).value();
  std::vector<double> scores;
  for (const auto& [example, own] : values) scores.push_back(own.scalars.front());
  return scores;
}

}  // namespace finetune
