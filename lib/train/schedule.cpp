#include "train/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "data/order.h"

namespace finetune {

UpdateSize resolve_update_size(const TrainerConfig& trainer, int replicas) {
  const AutoCount& accumulation = trainer.gradient_accumulation_steps;
  const int64_t batch_rows = trainer.batch_size.value_or(1) * replicas;
  if (!trainer.effective_batch_size) return {batch_rows * accumulation.value_or(1), accumulation.value_or(1), replicas};
  const int64_t rows = *trainer.effective_batch_size;
  return {rows, accumulation.value_or(trainer.batch_size ? std::max<int64_t>(rows / batch_rows, 1) : 1), replicas};
}

Schedule::Schedule(const TrainerConfig& trainer, UpdateSize size, int64_t training_rows, int64_t seed)
    : trainer_(trainer),
      size_(size),
      training_rows_(training_rows),
      seed_(seed),
      per_epoch_((training_rows + size.rows - 1) / size.rows),
      updates_(trainer.train_steps ? to_updates(*trainer.train_steps) : trainer.epochs * per_epoch_),
      interval_(per_epoch_ / std::max<int64_t>(trainer.checkpoints_per_epoch, 1)) {
  if (trainer.steps_per_checkpoint > 0) interval_ = to_updates(trainer.steps_per_checkpoint);
  interval_ = std::max<int64_t>(std::min({interval_, per_epoch_, updates_}), 1);
}

int64_t Schedule::evaluation_rows(int64_t available) const {
  if (!trainer_.eval_steps) return available;
  const int64_t batch = std::max(trainer_.eval_batch_size.value_or(1), trainer_.batch_size.value_or(1));
  return std::min(available, *trainer_.eval_steps * batch * size_.replicas);
}

std::span<const int64_t> Schedule::rows(int64_t update) {
  if (ordered_epoch_ != update / per_epoch_) {
    ordered_epoch_ = update / per_epoch_;
    order_ = epoch_order(training_rows_, seed_, ordered_epoch_, trainer_.should_shuffle);
  }
  const int64_t first = update % per_epoch_ * size_.rows;
  return std::span(order_).subspan(first, std::min(size_.rows, training_rows_ - first));
}

double Schedule::learning_rate(int64_t update) const {
  const SchedulerConfig& scheduler = trainer_.learning_rate_scheduler;
  double peak = trainer_.learning_rate;
  if (trainer_.learning_rate_scaling == RateScaling::Linear) peak *= static_cast<double>(size_.replicas);
  if (trainer_.learning_rate_scaling == RateScaling::Sqrt) peak *= std::sqrt(size_.replicas);

  const auto total = static_cast<double>(updates_);
  const auto step = static_cast<double>(update);
  const double warmup =
      std::max(scheduler.warmup_fraction * total, scheduler.warmup_evaluations * static_cast<double>(interval_));
  if (step < warmup) return peak * step / std::max(warmup, 1.0);

  const double since = step - std::ceil(warmup);
  switch (scheduler.decay) {
    case Decay::Linear:
      return peak * std::max((total - warmup - since) / std::max(total - warmup, 1.0), 0.0);
    case Decay::Exponential: {
      const double exponent =
          1 + (since * static_cast<double>(size_.batches) / static_cast<double>(scheduler.decay_steps));
      return peak * std::pow(scheduler.decay_rate, scheduler.staircase ? std::ceil(exponent) : exponent);
    }
    case Decay::Cosine:
      return cosine_rate(peak, static_cast<int64_t>(since));
    case Decay::None:
      break;
  }
  return peak;
}

// With warm restarts, by default at every evaluation, as in Ludwig.
double Schedule::cosine_rate(double peak, int64_t since_warmup) const {
  const SchedulerConfig& scheduler = trainer_.learning_rate_scheduler;
  int64_t period = scheduler.t_0 ? to_updates(*scheduler.t_0) : interval_;
  int64_t position = scheduler.t_mult == 1 ? since_warmup % period : since_warmup;
  for (; position >= period; period *= scheduler.t_mult) position -= period;
  const double phase = std::numbers::pi * static_cast<double>(position) / static_cast<double>(period);
  return scheduler.eta_min + ((peak - scheduler.eta_min) * (1 + std::cos(phase)) / 2);
}

}  // namespace finetune
