#pragma once

#include "adapter/initialisation.h"
#include "base/stopwatch.h"
#include "engine/placement.h"
#include "objective/objective.h"
#include "run/checkpoints.h"
#include "run/run_directory.h"
#include "train/job.h"
#include "train/optimizer.h"
#include "train/reporter.h"

namespace finetune {

enum class Ending { Finished, StoppedEarly, Interrupted };

// The loop of updates, evaluations and checkpoints. Every rank runs it alike; only rank 0 has a directory, and writes.
class Trainer {
 public:
  struct Environment {
    const Placement& place;
    const RunDirectory* directory;
    MetricsServer* metrics;
    std::function<bool()> interrupted;             // once true, it stays true
    std::function<void()> add_tokenizer;           // adds to the adapter's folder, once
    std::function<void(const fs::path&)> started;  // as in TrainRequest
  };

  // Takes the adapter and the moments from rank 0: from its checkpoint if it has one, else from `init`.
  Trainer(const Job& job, const Plan& plan, Model& model, TrainingState state, const std::optional<Checkpoint>& resumed,
          const InitialAdapter& init, Environment environment);

  // Leaves a checkpoint and the adapter, however it ends. If training diverges, it throws.
  Ending run();

  const TrainingState& state() const { return state_; }
  // What the adapter's initialisation took out of the base, if anything. On the host.
  const Tensor& removed() const { return removed_; }
  // The adapter as the run began, if the objective keeps that. On the device.
  Tensor reference() const { return objective_->reference(); }
  // What the run's adapter file holds: the best adapter if there is one, else the latest. On the host.
  Tensor kept_adapter() const { return best_.defined() ? best_ : model_.parameters().cpu(); }

 private:
  // Sums over the ranks that ride at the end of the gradient's all-reduce. The objective's come first.
  static constexpr int64_t kLoss = 0;
  enum Tally : int64_t { kInterrupted = Objective::kSums, kCheckpointDue, kGpuReportDue, kNorm };

  void restore(const std::optional<Checkpoint>& resumed, const InitialAdapter& init);
  double learning_rate() const;
  std::optional<Ending> step();
  bool update();
  Tensor finish_update(const Tensor& tallies, double loss_scale);
  void record_update(const Effort& effort, std::span<const double> tallies);
  void lower_loss_scale();
  [[noreturn]] void diverge(const std::string& what, const Tensor& last_good);

  bool measures_training() const { return settings_.evaluate_training_set && !settings_.skip_all_evaluation; }
  bool score(Evaluation& evaluation);
  bool evaluate();
  bool rescore_kept_adapter();
  bool is_best(const Evaluation& evaluation) const;
  bool stops_early() const;

  void checkpoint();
  void save_adapter(const Tensor& values);
  void publish();
  void report_gpus();

  const Job& job_;
  const TrainerConfig& settings_;
  Model& model_;
  Environment env_;
  Group& group_;
  TrainingState state_;
  Schedule schedule_;
  PassRunner runner_;
  std::unique_ptr<Objective> objective_;
  Optimizer optimizer_;
  std::string tokens_;  // as TrainingState::scored_tokens, of the job's rows
  Tensor best_;
  Tensor removed_;
  bool scales_loss_;
  std::optional<Reporter> reporter_;
  Stopwatch since_update_;
  Stopwatch since_checkpoint_;
  std::optional<Stopwatch> since_gpu_report_;
};

}  // namespace finetune
