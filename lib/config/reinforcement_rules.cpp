#include <fmt/format.h>

#include "base/error.h"
#include "base/regex.h"
#include "config/rules.h"

namespace finetune {
namespace {

void check_reward(const RewardConfig& reward, const std::string& section, const Node& root, Findings& findings) {
  const auto check_key = [&](const char* key, bool given, RewardType type, const char* type_name) {
    const Origin origin = origin_of(root, join_key(section, key));
    if (given && reward.type != type)
      findings.error(origin, fmt::format("belongs to `type: {}`. Set that, or remove it.", type_name));
    if (!given && reward.type == type && type != RewardType::Json) {
      findings.error(origin, fmt::format("is required for `type: {}`. Add it.", type_name));
    }
  };
  check_key("pattern", reward.pattern.has_value(), RewardType::Regex, "regex");
  check_key("keys", !reward.keys.empty(), RewardType::Json, "json");
  check_key("target", reward.target.has_value(), RewardType::Length, "length");
  check_key("path", reward.path.has_value(), RewardType::Model, "model");
  try {
    if (reward.pattern) Regex::for_searching(*reward.pattern);
  } catch (const ConfigError& error) {
    findings.error(origin_of(root, section + ".pattern"), error.what());
  }
}

}  // namespace

void check_reinforcement(const Config& config, const Node& root, bool trained, Findings& findings) {
  const ReinforcementConfig& settings = config.trainer.reinforcement;
  if (!config.trainer.samples_answers()) {
    if (settings.command.command)
      findings.error({.flag = "--reward_command", .key = "trainer.type"},
                     "must be `grpo` or `ppo` for a reward command. Set it, or leave the flag out.");
    return;
  }
  for (size_t index = 0; index < settings.rewards.size(); ++index) {
    check_reward(settings.rewards[index], fmt::format("trainer.rewards.{}", index), root, findings);
  }
  const GenerationConfig& generation = config.generation;
  if (!trained && (!generation.do_sample || generation.temperature == 0)) {
    findings.error(origin_of(root, generation.do_sample ? "generation.temperature" : "generation.do_sample"),
                   "makes every answer the likeliest, and learning from rewards needs samples. Remove it.");
  }
}

}  // namespace finetune
