#include "objective/rewards.h"

#include <cmath>

#include "base/strings.h"
#include "dist/launch/rank.h"
#include "objective/numbers.h"

namespace finetune {
namespace {

std::vector<RewardConfig> rewards_of(const Config& config) {
  const ReinforcementConfig& settings = config.trainer.reinforcement;
  if (!settings.rewards.empty() || settings.command.command) return settings.rewards;
  return {{RewardType::ExactMatch, 1}};
}

// A reward model may have another tokenizer, and a template of its own.
int64_t longest_for_reward_model(int64_t longest_row) { return (2 * longest_row) + 256; }

bool is_json_with(const std::string& text, const std::vector<std::string>& keys) {
  const Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  return !value.is_discarded() &&
         std::ranges::all_of(keys, [&](const std::string& key) { return value.contains(key); });
}

}  // namespace

Rewards::Rewards(const Config& config, const Placement& place, int64_t longest_row)
    : place_(place), has_command_(config.trainer.reinforcement.command.command.has_value()) {
  for (const RewardConfig& settings : rewards_of(config)) {
    Part& part = parts_.emplace_back(Part{settings});
    if (settings.pattern) part.pattern = Regex::for_searching(*settings.pattern);
    if (!settings.path) continue;
    BaseCache bases;
    part.model = std::make_unique<RewardModel>(RewardModel::open(*settings.path), place,
                                               longest_for_reward_model(longest_row), bases);
  }
  if (has_command_ && place.world.rank == 0) command_.emplace(config.trainer.reinforcement.command);
}

int64_t Rewards::bytes(const Config& config, const Hardware& hardware, int64_t longest_row) {
  int64_t total = 0;
  for (const RewardConfig& settings : rewards_of(config)) {
    if (settings.path)
      total += LoadedModel::bytes(RewardModel::open(*settings.path), hardware, longest_for_reward_model(longest_row));
  }
  return total;
}

void Rewards::check_rows(const Config& config, const Examples& examples) {
  for (const RewardConfig& settings : rewards_of(config)) {
    const bool numeric = settings.type == RewardType::Number;
    for (int64_t row = 0; (numeric || settings.type == RewardType::ExactMatch) && row < examples.size(); ++row) {
      const auto [cells, target, turns] = PromptRow::of(examples, row);
      if (target && (!numeric || std::isfinite(last_number(*target).value_or(NAN)))) continue;
      throw InputError(
          "the reward `{}` compares each answer with the output feature, and this row has no {} there: {}\n"
          "  Name its column in output_features, or give other trainer.rewards or a --reward_command.",
          numeric ? "number" : "exact_match", numeric ? "plain number or fraction" : "text",
          utf8_prefix(dump_json(cells), 300));
    }
  }
}

double Rewards::by_rule(const Part& part, const Response& response) {
  const RewardConfig& settings = part.settings;
  switch (settings.type) {
    case RewardType::ExactMatch:
      return trim(response.text) == trim(response.row.target.value()) ? 1 : 0;
    case RewardType::Number:
      return last_number(response.text) == last_number(response.row.target.value()) ? 1 : 0;
    case RewardType::Regex:
      return part.pattern.value().is_found_in(response.text) ? 1 : 0;
    case RewardType::Json:
      return is_json_with(response.text, settings.keys) ? 1 : 0;
    default:
      return -std::abs((static_cast<double>(response.tokens) / static_cast<double>(settings.target.value())) - 1);
  }
}

// Rank 0 asks, and tells the others the rewards, or what went wrong.
std::optional<std::vector<double>> Rewards::ask_command(std::span<const Response> responses,
                                                        const std::function<bool()>& interrupted) {
  OrderedJson outcome;
  if (command_) {
    const StallTimeoutPause pause(place_.world);
    std::vector<std::string> lines;
    for (const Response& response : responses) {
      lines.push_back(
          dump_json({{"prompt", response.prompt}, {"response", response.text}, {"row", response.row.cells}}));
    }
    try {
      if (const auto rewards = command_->score(lines, interrupted)) outcome = *rewards;
    } catch (const InputError& error) {
      command_.reset();
      outcome = error.what();
    }
  }
  outcome = OrderedJson::parse(place_.group->broadcast_text(dump_json(outcome)));
  if (outcome.is_string()) throw InputError("{}", outcome.get<std::string>());
  if (outcome.is_null()) return std::nullopt;
  std::vector<double> rewards;
  for (const OrderedJson& reward : outcome) rewards.push_back(reward.is_null() ? NAN : reward.get<double>());
  return rewards;
}

std::optional<std::vector<double>> Rewards::score(std::span<const Response> responses,
                                                  const std::function<bool()>& interrupted) try {
  std::optional<std::vector<double>> totals =
      has_command_ ? ask_command(responses, interrupted) : std::vector<double>(responses.size());
  if (!totals) return std::nullopt;
  for (const Part& part : parts_) {
    std::vector<double> own;
    std::vector<TokenIds> rows;
    for (const Response& response : responses) {
      if (part.model) {
        rows.push_back(part.model->encode(response.row, response.prompt, response.text));
      } else {
        own.push_back(by_rule(part, response));
      }
    }
    if (part.model) own = part.model->score(rows);
    for (size_t i = 0; i < own.size(); ++i) {
      if (!std::isfinite(own[i]))
        throw InputError("{}: the reward model's score is not finite.", part.settings.path.value());
      double& total = (*totals)[i];
      total = (std::isnan(total) ? 0 : total) + (part.settings.weight * own[i]);
    }
  }
  return totals;
} catch (const Error& error) {
  throw ObjectiveError(error.code(), error.what());
}

}  // namespace finetune
