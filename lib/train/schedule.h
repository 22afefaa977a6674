#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "config/config.h"
#include "data/epochs.h"
#include "run/state.h"

namespace finetune {

UpdateSize resolve_update_size(const TrainerConfig& trainer, int replicas);

// What plateaus in these evaluations' losses have made of the rate, by PyTorch's rule.
double plateau_factor(const SchedulerConfig& scheduler, std::span<const double> losses);

// The course of a run in updates, counted from 0: their rows, their rates and when to evaluate.
class Schedule {
 public:
  Schedule(const TrainerConfig& trainer, UpdateSize size, const Epochs& epochs);

  const UpdateSize& size() const { return size_; }
  int64_t epoch_rows() const { return epochs_.size(); }
  int64_t iterations() const { return trainer_.iterations(); }
  int64_t updates() const { return updates_; }
  int64_t updates_per_epoch() const { return per_epoch_; }
  int64_t interval() const { return interval_; }  // between evaluations
  int64_t evaluation_rows(int64_t available) const;

  // Where Ludwig's keys do not mean what a user of Hugging Face's trainer would expect.
  void note_surprises() const;
  double warmup_updates() const;

  // Valid until a call for another epoch.
  std::span<const int64_t> rows(int64_t update);
  double learning_rate(int64_t update) const;
  bool evaluates_after(int64_t done) const { return done > 0 && (done % interval_ == 0 || done == updates_); }

 private:
  int64_t to_updates(int64_t steps) const { return (steps + size_.batches - 1) / size_.batches; }
  double one_cycle_rate(double peak, double step) const;
  double wsd_rate(double peak, double step) const;
  double cosine_rate(double peak, int64_t since_warmup) const;

  TrainerConfig trainer_;
  UpdateSize size_;
  const Epochs& epochs_;
  int64_t per_epoch_;
  int64_t updates_;
  int64_t interval_;
  int64_t ordered_epoch_ = -1;
  std::vector<int64_t> order_;
};

}  // namespace finetune
