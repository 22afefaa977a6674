#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <string_view>

// What each objective and each backend needs. Code asks these tables, and does not test trainer.type or backend.type.
namespace finetune {

// An index into kObjectives. Only the default has a name, so that no code can test for another objective.
enum class TrainerType { Finetune };

// What an objective learns from.
enum class Feedback {
  Answers,   // the answer of each row
  Pairs,     // a chosen and a rejected answer
  Verdicts,  // one answer, marked desirable or not
  Rewards,   // the scores of answers that the model samples
};

// A head with one output. A reward head replaces the LM head; a value head stands beside it, during training only.
enum class ScalarUse { None, Reward, Value };

struct ObjectiveTraits {
  std::string_view name;  // the value of trainer.type
  Feedback feedback;
  bool reference = false;  // the loss compares with a reference model: the model as the run began
  ScalarUse scalar = ScalarUse::None;

  constexpr bool supervised() const { return feedback == Feedback::Answers; }
  constexpr bool pairs() const { return feedback == Feedback::Pairs; }
  constexpr bool verdicts() const { return feedback == Feedback::Verdicts; }
  constexpr bool samples() const { return feedback == Feedback::Rewards; }
  constexpr bool reward_model() const { return scalar == ScalarUse::Reward; }  // scores answers, and generates none
  constexpr bool value_head() const { return scalar == ScalarUse::Value; }
  // Without a value head, an answer's baseline is the mean reward of a group of answers to the same prompt.
  constexpr bool samples_groups() const { return samples() && !value_head(); }
};

// To add an objective, add a line here and a line to kFactories in lib/objective/objective.cpp.
constexpr auto kObjectives = std::to_array<ObjectiveTraits>({
    {"finetune", Feedback::Answers},
    {"dpo", Feedback::Pairs, true},
    {"simpo", Feedback::Pairs},
    {"orpo", Feedback::Pairs},
    {"kto", Feedback::Verdicts, true},
    {"reward", Feedback::Pairs, false, ScalarUse::Reward},
    {"grpo", Feedback::Rewards, true},
    {"ppo", Feedback::Rewards, true, ScalarUse::Value},
});

constexpr const ObjectiveTraits& traits_of(TrainerType type) { return kObjectives[static_cast<size_t>(type)]; }

// The scores of generated answers, in the order in which they are shown. A field of JSON answers has one more score,
// named as in `fields.address.city`.
constexpr auto kTaskScores = std::to_array<const char*>(
    {"exact_match", "json_valid", "json_match", "tool_name_match", "tool_arguments_match", "chrf", "rouge_l"});
constexpr std::string_view kFieldScore = "fields.";

constexpr bool is_field_score(std::string_view name) { return name.starts_with(kFieldScore); }
constexpr bool is_task_score(std::string_view name) {
  return is_field_score(name) || std::ranges::count(kTaskScores, name) > 0;
}

enum class BackendType { Local, Fsdp, Pipeline, Ray, DeepSpeed, Horovod };

// How a run's ranks divide the work. A replica's ranks are consecutive, and so stay on one machine if they can.
struct Mesh {
  int replicas = 1;  // whole copies of the base, each with its own rows
  int stages = 1;    // ranges of layers, through which the same rows flow
  int shards = 1;    // slices of every frozen layer, each with its own rows

  constexpr int replica_ranks() const { return stages * shards; }
  constexpr int stage_of(int rank) const { return rank / shards % stages; }
  constexpr int shard_of(int rank) const { return rank % shards; }

  // A step's rows are divided into this many shares. All the stages of a pipeline work on the same share.
  constexpr int data_ranks() const { return replicas * shards; }
  constexpr int share_of(int rank) const { return (rank / replica_ranks() * shards) + shard_of(rank); }
  constexpr int first_rank_of(int share) const { return (share / shards * replica_ranks()) + (share % shards); }
};

struct BackendTraits {
  std::string_view name;  // the value of backend.type
  int Mesh::*axis = &Mesh::replicas;
  bool supported = false;  // Ludwig's backends are read only so that the error can name a replacement
};

// In the order of BackendType.
constexpr auto kBackends = std::to_array<BackendTraits>({
    {"local", &Mesh::replicas, true},
    {"fsdp", &Mesh::shards, true},
    {"pipeline", &Mesh::stages, true},
    {"ray"},
    {"deepspeed"},
    {"horovod"},
});

constexpr const BackendTraits& traits_of(BackendType type) { return kBackends[static_cast<size_t>(type)]; }

}  // namespace finetune
