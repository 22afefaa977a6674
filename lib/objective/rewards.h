#pragma once

#include "data/encode/feedback.h"
#include "objective/objective.h"

namespace finetune {

struct Response {
  PromptRow row;
  std::string prompt;
  std::string text;
  int64_t tokens;  // without a stop token
};

// The user's reward function: a program that reads a line for each answer, and writes a line with the reward. A call
// gives nothing once `interrupted` holds. A program that dies, hangs, or writes anything but finite numbers or null
// (which gives NaN) is an InputError. The program and its children end with the function, or with this process.
using RewardCommand = std::function<std::optional<std::vector<double>>(std::span<const std::string> lines,
                                                                       const std::function<bool()>& interrupted)>;
RewardCommand start_reward_command(const RewardCommandConfig& settings);

// The sum of trainer.rewards and --reward_command. All ranks make the same calls, and get the same results.
class Rewards {
 public:
  // `longest_row` counts the tokens of a prompt and its answer.
  Rewards(const Config& config, const Placement& place, int64_t longest_row);

  // The memory that the reward models take on each rank.
  static int64_t bytes(const Config& config, const Hardware& hardware, int64_t longest_row);
  // Throws an InputError for a row that lacks the target which a reward compares with.
  static void check_rows(const Config& config, const Examples& examples);

  // An answer gets NaN if the command is the only reward, and abstains. A failure is an ObjectiveError. No value if
  // rank 0 was interrupted.
  std::optional<std::vector<double>> score(std::span<const Response> responses,
                                           const std::function<bool()>& interrupted);

  using Function = std::function<std::vector<double>(std::span<const Response>)>;

 private:
  std::optional<std::vector<double>> ask_command(std::span<const Response> responses,
                                                 const std::function<bool()>& interrupted);

  const Placement& place_;
  std::vector<std::pair<RewardConfig, Function>> functions_;
  bool has_command_;
  RewardCommand command_;  // on rank 0
};

}  // namespace finetune
