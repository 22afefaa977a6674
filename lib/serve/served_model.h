#pragma once

#include "serve/scorer.h"
#include "serve/settings.h"

namespace finetune {

// One run's model, or the base, under its name. What describes it may be read from any thread.
class ServedModel {
 public:
  enum class Kind { Generator, Classifier, Reward };
  // A request's next token; or, from a model that does not generate, its scores.
  struct Progress : Generator::Progress {
    std::vector<double> scores;
  };
  struct Load {
    int64_t running = 0;
    int64_t waiting = 0;
    int64_t computed_tokens = 0;
  };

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
  // No token has more bytes.
  size_t longest_token() const { return longest_token_; }
  // A classifier's, in the order of its scores.
  const Classes& classes() const { return scorer_.value().classes(); }

  // As Generator's, for every kind.
  void submit(Generator::Request request);
  std::vector<Progress> step();
  void cancel(int64_t id);
  void cancel_client(int64_t client);
  bool idle() const { return scorer_ ? scorer_->idle() : generator_.value().idle(); }
  Load load() const;

 private:
  std::string name_;
  Kind kind_ = Kind::Generator;
  ModelText text_;
  Config config_;
  Config chat_config_;
  Prompter prompter_;
  Prompter chat_prompter_;
  int64_t max_length_;
  size_t longest_token_ = 0;
  std::optional<LoadedModel> loaded_;
  std::optional<Generator> generator_;
  std::optional<Scorer> scorer_;
};

}  // namespace finetune
