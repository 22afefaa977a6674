#pragma once

#include "base/regex.h"
#include "objective/objective.h"
#include "objective/reward_command.h"
#include "objective/reward_model.h"

namespace finetune {

struct Response {
  PromptRow row;
  std::string prompt;
  std::string text;
  int64_t tokens;  // without a stop token
};

// trainer.rewards and --reward_command, summed. All ranks make the same calls, and get the same.
class Rewards {
 public:
  // `longest_row` is a prompt's and an answer's tokens.
  Rewards(const Config& config, const Placement& place, int64_t longest_row);

  // What the reward models take on each rank.
  static int64_t bytes(const Config& config, const Hardware& hardware, int64_t longest_row);
  // A row without the target that a reward compares with is an InputError.
  static void check_rows(const Config& config, const Examples& examples);

  // NaN for an answer that has only the command's reward, if the command abstains.
  // A failure is an ObjectiveError. Nothing if rank 0 was interrupted.
  std::optional<std::vector<double>> score(std::span<const Response> responses,
                                           const std::function<bool()>& interrupted);

 private:
  struct Part {
    RewardConfig settings;
    std::optional<Regex> pattern;
    std::unique_ptr<RewardModel> model;
  };

  static double by_rule(const Part& part, const Response& response);
  std::optional<std::vector<double>> ask_command(std::span<const Response> responses,
                                                 const std::function<bool()>& interrupted);

  const Placement& place_;
  std::vector<Part> parts_;
  bool has_command_;
  std::optional<RewardCommand> command_;  // on rank 0
};

}  // namespace finetune
