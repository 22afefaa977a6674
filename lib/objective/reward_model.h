#pragma once

#include "data/encode/prompt_rows.h"
#include "engine/pass_runner.h"
#include "run/loaded_model.h"

namespace finetune {

// A reward run, with its layers split over all the ranks, which make the same calls.
class RewardModel {
 public:
  // `longest_row` is the most that it will read; it cuts what is longer.
  RewardModel(const TrainedRun& run, const Placement& place, int64_t longest_row, BaseCache& bases);

  // One that is no reward run is a ConfigError.
  static TrainedRun open(const std::string& path);

  // For rows in the run's own layout, which need only the chosen answer. `name` is for messages.
  TokenIds encode(const OrderedJson& cells, const std::string& name) const {
    return prompter_.with_answer(cells, name);
  }
  // For another run's row, and a response to `prompt`.
  TokenIds encode(const PromptRow& row, const std::string& prompt, const std::string& response) const;
  std::vector<double> score(std::span<const TokenIds> rows);

 private:
  Config config_;
  Config as_conversations_;  // with the columns `prompt` and `chosen`
  ModelText text_;
  Prompter prompter_;
  Prompter of_conversations_;
  LoadedModel loaded_;
  PassRunner runner_;
};

}  // namespace finetune
