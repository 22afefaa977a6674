#pragma once

#include <array>
#include <cstddef>
#include <string_view>

// What each objective and each backend needs. Code asks these tables, and does not test trainer.type or backend.type.
namespace finetune {

enum class TrainerType { Finetune, Dpo, Simpo, Orpo, Kto, Reward, Grpo, Ppo };

// What an objective learns from.
enum class Feedback {
  Answers,   // the answer of each row
  Pairs,     // a chosen and a rejected answer
  Verdicts,  // one answer, marked desirable or not
  Rewards,   // the scores of answers that the model samples
};

// A head that gives one number. A reward replaces the logits; a value stands beside them, for training alone.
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
  constexpr bool reward_model() const { return scalar == ScalarUse::Reward; }  // scores answers, and writes none
  constexpr bool value_head() const { return scalar == ScalarUse::Value; }
};

// In the order of TrainerType.
constexpr std::array<ObjectiveTraits, 8> kObjectives = {{
    {"finetune", Feedback::Answers},
    {"dpo", Feedback::Pairs, true},
    {"simpo", Feedback::Pairs},
    {"orpo", Feedback::Pairs},
    {"kto", Feedback::Verdicts, true},
    {"reward", Feedback::Pairs, false, ScalarUse::Reward},
    {"grpo", Feedback::Rewards, true},
    {"ppo", Feedback::Rewards, true, ScalarUse::Value},
}};

constexpr const ObjectiveTraits& traits_of(TrainerType type) { return kObjectives[static_cast<size_t>(type)]; }

enum class BackendType { Local, Fsdp, Pipeline, Ray, DeepSpeed, Horovod };

// How a run's ranks divide the work. Each backend lays all its ranks along one axis.
struct Mesh {
  int replicas = 1;  // whole copies of the base, each with rows of its own
  int stages = 1;    // ranges of layers, through which the same rows flow
  int shards = 1;    // slices of every frozen layer, each with rows of its own

  // The ranks among which a step's rows are dealt.
  constexpr int data_ranks() const { return replicas * shards; }
  constexpr int ranks() const { return replicas * stages * shards; }
};

constexpr Mesh mesh_of(BackendType type, int ranks) {
  if (type == BackendType::Pipeline) return {.stages = ranks};
  return type == BackendType::Fsdp ? Mesh{.shards = ranks} : Mesh{.replicas = ranks};
}

}  // namespace finetune
