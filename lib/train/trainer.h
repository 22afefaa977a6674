#pragma once

#include "adapter/initialisation.h"
#include "objective/objective.h"
#include "train/answer_evaluator.h"
#include "train/optimizer.h"
#include "train/reporter.h"
#include "train/run_writer.h"

namespace finetune {

enum class Ending { Finished, StoppedEarly, Interrupted };

// The loop of steps, evaluations and checkpoints. Every rank runs the same loop, and only rank 0 writes files.
class Trainer {
 public:
  // `interrupted` may never go back from true to false.
  Trainer(const Job& job, const Plan& plan, Model& model, const Placement& place, TrainingState state,
          std::function<bool()> interrupted);

  // Broadcasts the adapter and the optimizer's moments from rank 0's checkpoint, or else from `init`.
  void restore(const std::optional<Checkpoint>& resumed, const InitialAdapter& init);
  // Leaves a checkpoint and the adapter, however training ends. Divergence throws. Only rank 0 passes the two pointers.
  Ending run(RunWriter* writer, Reporter* reporter);

  const TrainingState& state() const { return state_; }
  // What the adapter's initialisation subtracted from the base, if anything. On the host.
  const Tensor& removed() const { return removed_; }
  // The adapter as the run began, if the objective has a reference model. On the device.
  Tensor reference() const { return objective_->reference(); }
  // What the run's adapter file holds: the best adapter if there is one, else the latest. On the host.
  Tensor kept_adapter() const { return best_.defined() ? best_ : model_.parameters().cpu(); }
  // The hash of an adapter's file, which must be the same on all ranks.
  std::string agreed_hash(const Tensor& values) const;

 private:
  // Indices of the sums that travel at the end of the gradient's all-reduce. The objective's sums come first.
  static constexpr int64_t kLoss = 0;
  enum Tally : int64_t { kInterrupted = Objective::kSums, kCheckpointDue, kGpuReportDue, kNorm };

  Tensor copy_adapter() const { return model_.parameters().to(at::kCPU, at::kFloat, false, /*copy=*/true); }
  double learning_rate() const;
  Ending loop();
  bool step();
  Tensor finish_step(const Tensor& tallies, double loss_scale);
  void record_step(const Effort& effort, const Tensor& tallies);
  void lower_loss_scale();
  [[noreturn]] void diverge(const std::string& what, const Tensor& last_good);

  bool measures_training() const { return settings_.evaluate_training_set && !settings_.skip_all_evaluation; }
  bool score(Evaluation& evaluation);
  bool evaluate();
  bool rescore_kept_adapter();
  bool is_best(const Evaluation& evaluation) const;
  bool stops_early() const;

  void checkpoint();
  void publish();
  void report_gpus();

  const Job& job_;
  const TrainerConfig& settings_;
  Model& model_;
  const Placement& place_;
  Group& group_;
  std::function<bool()> interrupted_;
  TrainingState state_;
  Schedule schedule_;
  MicroBatchRunner runner_;
  std::unique_ptr<Objective> objective_;
  std::optional<AnswerEvaluator> answerer_;  // if evaluations generate answers
  Optimizer optimizer_;
  std::string tokens_;  // a hash of the job's rows, to compare with TrainingState::scored_tokens
  bool scales_loss_;
  Tensor best_;
  std::vector<ScoredAnswers> latest_answers_;
  std::vector<ScoredAnswers> best_answers_;  // until they are saved
  Tensor removed_;
  RunWriter* writer_ = nullptr;
  Reporter* reporter_ = nullptr;
  Stopwatch since_step_;
  Stopwatch since_checkpoint_;
  std::optional<Stopwatch> since_gpu_report_;
};

}  // namespace finetune
