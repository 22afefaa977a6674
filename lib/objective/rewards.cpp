#include "objective/rewards.h"

#include "base/regex.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "data/order.h"
#include "dist/rank.h"
#include "objective/evaluation.h"
#include "objective/numbers.h"
#include "text/prompt_template.h"

namespace finetune {
namespace {

std::vector<RewardConfig> rewards_of(const Config& config) {
  const ReinforcementConfig& settings = config.trainer.reinforcement;
  if (!config.trainer.samples_answers()) return {};
  if (!settings.rewards.empty() || settings.command.command) return settings.rewards;
  return {{RewardType::ExactMatch, 1}};
}

// A reward model may have another tokenizer and another template, and so needs more tokens than the policy.
int64_t longest_for_reward_model(int64_t longest_row) { return (2 * longest_row) + 256; }

TrainedRun open_reward_run(const std::string& path) {
  TrainedRun run(path, {});
  if (run.config().trainer.objective().reward_model()) return run;
  throw ConfigError("trainer.rewards: {} is not a reward model. Train one with `trainer.type: reward`.", path);
}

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

// A reward run, with its layers split over all the ranks. Rows longer than `longest_row` are truncated.
class RewardModel {
 public:
  RewardModel(const TrainedRun& run, const Placement& place, int64_t longest_row, BaseCache& bases)
      : config_(for_single_answers(run.config(), longest_row)),
        text_(run.text()),
        model_(run, Variant::Tuned, place, longest_row, bases) {}

  std::vector<double> score(std::span<const Response> responses) {
    ExamplesBuilder examples;
    for (const Response& response : responses) {
      const TokenIds ids = encode(response);
      examples.add({ids, ids});
    }
    std::vector<double> scores;
    model_.add_rewards(model_.packer(std::move(examples).finish()), ascending(std::ssize(responses)), scores);
    return scores;
  }

 private:
  // Uses the row's columns where the reward run has the same columns. Otherwise the policy's prompt is the input.
  TokenIds encode(const Response& response) const {
    constexpr const char* kName = "a row for the reward model";
    const auto& [row, prompt, text, tokens] = response;
    const std::optional<ChatConfig>& chat = config_.prompt.chat;
    const OrderedJson answer = {{"role", "assistant"}, {"content", text}};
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
                    : config_.output_feature.value().column] = text;
    return prompter_.with_answer(cells, kName);
  }

  Config config_;
  Config as_conversations_ = with_conversation_columns(config_);
  ModelText text_;
  Prompter prompter_{config_, text_};
  Prompter of_conversations_{as_conversations_, text_};
  ScoringModel model_;
};

bool is_json_with(const std::string& text, const std::vector<std::string>& keys) {
  const Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  return !value.is_discarded() &&
         std::ranges::all_of(keys, [&](const std::string& key) { return value.contains(key); });
}

double by_rule(const RewardConfig& settings, const std::optional<Regex>& pattern, const Response& response) {
  switch (settings.type) {
    case RewardType::ExactMatch:
      return trim(response.text) == trim(response.row.target.value()) ? 1 : 0;
    case RewardType::Number:
      return last_number(response.text) == last_number(response.row.target.value()) ? 1 : 0;
    case RewardType::Regex:
      return pattern.value().is_found_in(response.text) ? 1 : 0;
    case RewardType::Json:
      return is_json_with(response.text, settings.keys) ? 1 : 0;
    default:
      return -std::abs((static_cast<double>(response.tokens) / static_cast<double>(settings.target.value())) - 1);
  }
}

Rewards::Function reward_function(const RewardConfig& settings, const Placement& place, int64_t longest_row) {
  if (settings.path) {
    BaseCache bases;
    auto model = std::make_shared<RewardModel>(open_reward_run(*settings.path), place,
                                               longest_for_reward_model(longest_row), bases);
    return [model](std::span<const Response> responses) { return model->score(responses); };
  }
  const auto pattern = settings.pattern ? std::optional(Regex::for_searching(*settings.pattern)) : std::nullopt;
  return [settings, pattern](std::span<const Response> responses) {
    std::vector<double> scores;
    for (const Response& response : responses) scores.push_back(by_rule(settings, pattern, response));
    return scores;
  };
}

// Rank 0 runs the reward command, and sends this to the other ranks.
struct CommandReply {
  bool interrupted = false;
  std::string error;
  std::vector<double> rewards;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CommandReply, interrupted, error, rewards)

}  // namespace

Rewards::Rewards(const Config& config, const Placement& place, int64_t longest_row)
    : place_(place), has_command_(config.trainer.reinforcement.command.command.has_value()) {
  for (const RewardConfig& settings : rewards_of(config))
    functions_.emplace_back(settings, reward_function(settings, place, longest_row));
  if (has_command_ && place.world.rank == 0) command_ = start_reward_command(config.trainer.reinforcement.command);
}

int64_t Rewards::bytes(const Config& config, const Hardware& hardware, int64_t longest_row) {
  Hardware replica = hardware;
  replica.ranks /= static_cast<int>(config.backend.replicas);
  int64_t total = 0;
  for (const RewardConfig& settings : rewards_of(config)) {
    if (settings.path)
      total += LoadedModel::bytes(open_reward_run(*settings.path), replica, longest_for_reward_model(longest_row));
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
          "  Name the column in output_features, or give other trainer.rewards or a --reward_command.",
          numeric ? "number" : "exact_match", numeric ? "plain number or fraction" : "text",
          utf8_prefix(dump_json(cells), 300));
    }
  }
}

std::optional<std::vector<double>> Rewards::ask_command(std::span<const Response> responses,
                                                        const std::function<bool()>& interrupted) {
  CommandReply reply{.interrupted = true};
  if (command_) {
    const StallTimeoutPause pause(place_.world);
    std::vector<std::string> lines;
    for (const auto& [row, prompt, text, tokens] : responses)
      lines.push_back(dump_json({{"prompt", prompt}, {"response", text}, {"row", row.cells}}));
    try {
      if (const auto rewards = command_(lines, interrupted)) reply = {.rewards = *rewards};
    } catch (const InputError& error) {
      command_ = nullptr;
      reply = {.error = unicode::repaired(error.what())};
    }
  }
  reply = place_.group->broadcast(reply);
  if (!reply.error.empty()) throw InputError("{}", reply.error);
  return reply.interrupted ? std::nullopt : std::optional(reply.rewards);
}

std::optional<std::vector<double>> Rewards::score(std::span<const Response> responses,
                                                  const std::function<bool()>& interrupted) try {
  std::optional<std::vector<double>> totals =
      has_command_ ? ask_command(responses, interrupted) : std::vector<double>(responses.size());
  if (!totals) return std::nullopt;
  for (const auto& [settings, function] : functions_) {
    const std::vector<double> own = function(responses);
    for (size_t i = 0; i < own.size(); ++i) {
      if (!std::isfinite(own[i]))
        throw InputError("{}: the reward model's score is not finite.", settings.path.value());
      double& total = (*totals)[i];
      total = (std::isnan(total) ? 0 : total) + (settings.weight * own[i]);
    }
  }
  return totals;
} catch (const Error& error) {
  throw ObjectiveError(error.code(), error.what());
}

}  // namespace finetune
