#pragma once

#include "evaluate/scoring.h"
#include "generate/generator.h"
#include "objective/reward_model.h"
#include "serve/settings.h"

namespace finetune {

// One run's model, or the base, under its name. What is const may be used from any thread.
class ServedModel {
 public:
  enum class Kind { Generator, Classifier, Reward };

  // All ranks make it together. Several share the base in `bases`.
  ServedModel(const TrainedRun& run, Variant variant, const Placement& place, const ServeSettings& settings,
              BaseCache& bases);

  // Once all the models are loaded, each takes its KV cache from what they leave.
  void take_cache(const ServeSettings& settings, int64_t shares);

  const std::string& name() const { return name_; }
  Kind kind() const { return kind_; }
  const Config& config() const { return config_; }
  const Prompter& prompter() const { return prompter_; }
  const Prompter& chat_prompter() const { return chat_prompter_; }
  int64_t max_length() const { return max_length_; }
  int64_t vocabulary() const { return text_.vocabulary_size; }

  // Null unless it generates.
  Generator* generator() { return generator_ ? &*generator_ : nullptr; }
  // For the other kinds, each prompt's {"response", "probabilities"} or {"score"}.
  std::vector<Json> predict(std::span<const TokenIds> prompts);

 private:
  std::string name_;
  Kind kind_ = Kind::Generator;
  ModelText text_;
  Config config_;
  Config chat_config_;
  Prompter prompter_;
  Prompter chat_prompter_;
  int64_t max_length_;
  std::optional<LoadedModel> loaded_;
  std::optional<Generator> generator_;
  std::optional<Classifier> classifier_;
  std::optional<RewardModel> reward_;
};

}  // namespace finetune
