#pragma once

#include "config/config.h"
#include "data/order.h"
#include "run/checkpoints.h"

namespace finetune {

GlobalBatch resolve_global_batch(const Config& config, int ranks);

// The factor by which PyTorch's ReduceLROnPlateau has cut the learning rate, after evaluations with these losses.
double plateau_factor(const SchedulerConfig& scheduler, std::span<const double> losses);

// The course of a run in optimizer steps, counted from 0: each step's rows and learning rate, and when to evaluate.
class Schedule {
 public:
  Schedule(const TrainerConfig& trainer, GlobalBatch size, const Epochs& epochs);

  const GlobalBatch& size() const { return size_; }
  int64_t epoch_rows() const { return epochs_.size(); }
  int64_t iterations() const { return trainer_.iterations(); }
  int64_t steps() const { return steps_; }
  int64_t steps_per_epoch() const { return per_epoch_; }
  int64_t interval() const { return interval_; }  // the steps between evaluations
  int64_t evaluation_rows(int64_t available) const;

  // Notes where Ludwig's keys do not mean what a user of Hugging Face's trainer would expect.
  void note_surprises() const;

  // Valid until a call for another epoch.
  std::span<const int64_t> rows(int64_t step);
  double learning_rate(int64_t done) const;
  bool evaluates_after(int64_t done) const { return done > 0 && (done % interval_ == 0 || done == steps_); }

 private:
  int64_t to_steps(int64_t batches) const { return (batches + size_.batches - 1) / size_.batches; }
  double warmup_steps() const;

  TrainerConfig trainer_;
  GlobalBatch size_;
  const Epochs& epochs_;
  int64_t per_epoch_;
  int64_t steps_;
  int64_t interval_;
  int64_t ordered_epoch_ = -1;
  std::vector<int64_t> order_;
};

}  // namespace finetune
