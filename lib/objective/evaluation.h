#pragma once

#include <ATen/ops/empty_like.h>

#include "engine/setup.h"
#include "objective/objective.h"
#include "run/loaded_model.h"

// Scoring rows with forward passes alone. All ranks make the same calls, and get the same results.
namespace finetune {

// Calls `body` for blocks of the split's rows, each from one dataset. Stops and returns false if `body` returns false.
bool for_blocks(const Split& split, const std::function<bool(std::span<const int64_t>)>& body);

// The mean loss over all rows, and over each dataset's rows.
class MeanLoss {
 public:
  void add(int32_t dataset, double sum, double terms) {
    by_dataset_[dataset].first += sum;
    by_dataset_[dataset].second += terms;
  }
  double terms() const;
  Json to_json(const Config& config) const;  // with `loss` and `datasets`

 private:
  std::map<int32_t, std::pair<double, double>> by_dataset_;  // the sum, and its number of terms
};

// Adds the example prompt + answer, with labels on the answer, truncated to `max_length`.
void add_answered(std::span<const int32_t> prompt, std::span<const int32_t> answer, ExamplesBuilder& examples,
                  int64_t max_length = INT64_MAX);

double total_of(const std::vector<float>& values);
// Throws a DivergedError unless all these outputs of the model are finite.
void require_finite(std::span<const double> outputs);

struct Classification {
  std::string label;  // the likeliest
  std::map<std::string, double> probabilities;
};

// The softmax of the labels' log-likelihoods, which are all finite.
std::vector<double> class_probabilities(std::vector<double> log_likelihoods);
// Scores every label as the answer to each prompt. `packer` gives the settings for sharing prefixes. No value if a rank
// was interrupted.
std::optional<std::vector<Classification>> classify(MicroBatchRunner& runner, const Packer& packer,
                                                    std::span<const TokenIds> prompts, const Classes& classes);

// A trained run's model, loaded for scoring that cannot be interrupted.
struct ScoringModel {
  ScoringModel(const TrainedRun& run, Variant variant, const Placement& place, int64_t longest_row, BaseCache& bases)
      : loaded(run, variant, place, longest_row, bases),
        runner(loaded.model(), place, loaded.plan(), [] { return false; }) {}

  Packer packer(const Examples& examples) { return packer_for(examples, loaded.config(), loaded.model().setup()); }
  // Appends a reward model's score for each example of these rows.
  void add_rewards(const Packer& packer, std::span<const int64_t> rows, std::vector<double>& scores);

  LoadedModel loaded;
  MicroBatchRunner runner;
};

// The reference model: the same base with the adapter's initial values, which are swapped in while scoring.
class Reference {
 public:
  explicit Reference(MicroBatchRunner& runner)
      : runner_(runner), adapter_(at::empty_like(runner.model().parameters())) {}

  const Tensor& adapter() const { return adapter_; }  // uninitialised at first
  // As MicroBatchRunner::score.
  std::optional<ValuesByExample> score(const Packer& packer, std::span<const int64_t> rows, ForwardMode mode,
                                       double temperature = 1);
  // Each example's summed log-probabilities, cached under `name`. Scores the `rows` that are not cached yet; examples
  // of other rows may be NaN. Null if a rank was interrupted.
  const std::vector<double>* sums(const std::string& name, const Packer& packer, std::span<const int64_t> rows,
                                  ForwardMode mode);
  // A checkpoint keeps the sums, because scoring again in other micro-batches would round differently.
  NamedTensors state() const;
  void restore(const SafetensorsFile* file);

 private:
  MicroBatchRunner& runner_;
  Tensor adapter_;
  std::map<std::string, std::vector<double>> sums_;
};

}  // namespace finetune
