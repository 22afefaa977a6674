#include "train/schedule.h"

#include <cmath>
#include <numbers>

#include "base/log.h"

namespace finetune {
namespace {

// Half a cosine from one rate to another, as `part` goes from 0 to 1.
double anneal(double from, double to, double part) {
  return to + ((from - to) * (1 + std::cos(std::numbers::pi * part)) / 2);
}

// PyTorch's OneCycleLR, for the learning rate alone.
double one_cycle_rate(const SchedulerConfig& scheduler, double peak, double step, double total) {
  const double first = peak / scheduler.div_factor;
  const double top = (scheduler.pct_start * total) - 1;
  if (step <= top) return top > 0 ? anneal(first, peak, step / top) : peak;
  return anneal(peak, first / scheduler.final_div_factor, (step - top) / (total - 1 - top));
}

// `done` is a fraction of the run.
double wsd_rate(const SchedulerConfig& scheduler, double peak, double done) {
  const double flat_until = scheduler.wsd_warmup_fraction + scheduler.wsd_stable_fraction;
  if (done < scheduler.wsd_warmup_fraction) return peak * done / scheduler.wsd_warmup_fraction;
  return done < flat_until ? peak : anneal(peak, 0, (done - flat_until) / (1 - flat_until));
}

// With warm restarts, as in Ludwig. `period` is the length of the first cosine.
double cosine_rate(const SchedulerConfig& scheduler, double peak, int64_t since_warmup, int64_t period) {
  int64_t position = scheduler.t_mult == 1 ? since_warmup % period : since_warmup;
  for (; position >= period; period *= scheduler.t_mult) position -= period;
  return anneal(peak, scheduler.eta_min, static_cast<double>(position) / static_cast<double>(period));
}

}  // namespace

double plateau_factor(const SchedulerConfig& scheduler, std::span<const double> losses) {
  constexpr double kLeastGain = 1e-4;
  double best = INFINITY;
  int64_t without_gain = 0;
  int64_t cuts = 0;
  for (const double loss : losses) {
    const bool gains = loss < best * (1 - kLeastGain);
    best = gains ? loss : best;
    without_gain = gains ? 0 : without_gain + 1;
    if (without_gain <= scheduler.reduce_on_plateau_patience) continue;
    ++cuts;
    without_gain = 0;
  }
  return std::pow(scheduler.reduce_on_plateau_rate, std::min(cuts, scheduler.reduce_on_plateau));
}

GlobalBatch resolve_global_batch(const Config& config, int ranks) {
  const TrainerConfig& trainer = config.trainer;
  const int replicas = config.backend.mesh(ranks).data_ranks();
  const AutoCount& accumulation = trainer.gradient_accumulation_steps;
  const int64_t batch_rows = trainer.batch_size.value_or(1) * replicas;
  if (!trainer.effective_batch_size) return {batch_rows * accumulation.value_or(1), accumulation.value_or(1), replicas};
  const int64_t rows = *trainer.effective_batch_size;
  return {rows, accumulation.value_or(trainer.batch_size ? std::max<int64_t>(rows / batch_rows, 1) : 1), replicas};
}

Schedule::Schedule(const TrainerConfig& trainer, GlobalBatch size, const Epochs& epochs)
    : trainer_(trainer),
      size_(size),
      epochs_(epochs),
      per_epoch_((epochs.size() + size.rows - 1) / size.rows * trainer.iterations()),
      steps_(trainer.max_updates.value_or(trainer.train_steps ? to_steps(*trainer.train_steps)
                                                              : trainer.epochs * per_epoch_)),
      interval_(per_epoch_ / std::max<int64_t>(trainer.checkpoints_per_epoch, 1)) {
  if (trainer.steps_per_checkpoint > 0) interval_ = to_steps(trainer.steps_per_checkpoint);
  interval_ = std::max<int64_t>(std::min({interval_, per_epoch_, steps_}), 1);
}

int64_t Schedule::evaluation_rows(int64_t available) const {
  if (!trainer_.eval_steps) return available;
  const int64_t batch = std::max(trainer_.eval_batch_size.value_or(1), trainer_.batch_size.value_or(1));
  return std::min(available, *trainer_.eval_steps * batch * size_.replicas);
}

std::span<const int64_t> Schedule::rows(int64_t step) {
  if (ordered_epoch_ != step / per_epoch_) {
    ordered_epoch_ = step / per_epoch_;
    order_ = epochs_.order(ordered_epoch_, size_.rows, trainer_.group_by_prefix);
  }
  const int64_t first = step % per_epoch_ / trainer_.iterations() * size_.rows;
  return std::span(order_).subspan(first, std::min(size_.rows, epochs_.size() - first));
}

double Schedule::learning_rate(int64_t done) const {
  const SchedulerConfig& scheduler = trainer_.learning_rate_scheduler;
  double peak =
      scheduler.decay == Decay::OneCycle ? scheduler.max_lr.value_or(trainer_.learning_rate) : trainer_.learning_rate;
  if (trainer_.learning_rate_scaling == RateScaling::Linear) peak *= static_cast<double>(size_.replicas);
  if (trainer_.learning_rate_scaling == RateScaling::Sqrt) peak *= std::sqrt(size_.replicas);

  const auto total = static_cast<double>(steps_);
  const auto step = static_cast<double>(done);
  if (scheduler.decay == Decay::OneCycle) return one_cycle_rate(scheduler, peak, step, total);
  if (scheduler.decay == Decay::WarmupStableDecay) return wsd_rate(scheduler, peak, step / total);

  const double warmup = warmup_steps();
  if (step < warmup) return peak * step / std::max(warmup, 1.0);

  const double since = step - std::ceil(warmup);
  const double decayed = std::min(since / std::max(total - std::ceil(warmup), 1.0), 1.0);
  switch (scheduler.decay) {
    case Decay::Linear:
      return peak * std::max((total - warmup - since) / std::max(total - warmup, 1.0), 0.0);
    case Decay::Exponential: {
      const double exponent =
          1 + (since * static_cast<double>(size_.batches) / static_cast<double>(scheduler.decay_steps));
      return peak * std::pow(scheduler.decay_rate, scheduler.staircase ? std::ceil(exponent) : exponent);
    }
    case Decay::Cosine:
      return cosine_rate(scheduler, peak, static_cast<int64_t>(since),
                         scheduler.t_0 ? to_steps(*scheduler.t_0) : interval_);
    case Decay::CosineOnce:
      return anneal(peak, scheduler.eta_min, decayed);
    case Decay::InverseSqrt:
      return peak /
             std::sqrt(std::max(static_cast<int64_t>(since) * size_.batches, scheduler.inverse_sqrt_warmup_steps));
    case Decay::InverseSqrtFromPeak: {
      const double timescale = warmup > 0 ? warmup : 10'000;  // as in Transformers
      return peak * std::sqrt(timescale / (step - warmup + timescale));
    }
    case Decay::Polynomial:  // unlike Ludwig, which subtracts the warm-up twice and so exceeds the peak
      return peak * std::lerp(scheduler.polynomial_end_lr, 1.0, std::pow(1 - decayed, scheduler.polynomial_power));
    default:
      return peak;
  }
}

double Schedule::warmup_steps() const {
  const SchedulerConfig& scheduler = trainer_.learning_rate_scheduler;
  double steps = std::max({scheduler.warmup_fraction * static_cast<double>(steps_),
                           scheduler.warmup_evaluations * static_cast<double>(interval_),
                           static_cast<double>(scheduler.warmup_updates)});
  if (scheduler.warmup_rounding == WarmupRounding::Down) {
    steps = std::floor(steps) == 1 ? 2 : std::floor(steps);
  } else if (scheduler.warmup_rounding == WarmupRounding::Up || scheduler.decay == Decay::CosineOnce) {
    steps = std::ceil(steps);
  }
  return std::min(steps, static_cast<double>(scheduler.max_warmup_updates.value_or(INT64_MAX)));
}

void Schedule::note_surprises() const {
  if (trainer_.train_steps && !trainer_.max_updates && steps_ != *trainer_.train_steps) {
    log::note(
        "trainer.train_steps counts batches, {} per optimizer step, so {} of them make {} steps. trainer.max_updates "
        "counts optimizer steps.",
        size_.batches, *trainer_.train_steps, steps_);
  }
  const SchedulerConfig& scheduler = trainer_.learning_rate_scheduler;
  if (scheduler.decay == Decay::Cosine && !scheduler.t_0 &&
      std::ceil(warmup_steps()) + static_cast<double>(interval_) < static_cast<double>(steps_)) {
    log::note(
        "`decay: cosine` restarts at the peak rate after {} steps, as in Ludwig. For one decay over the whole run, "
        "use cosine_once.",
        interval_);
  }
}

}  // namespace finetune
