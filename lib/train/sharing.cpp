#include "train/sharing.h"

#include <fmt/format.h>

#include "data/split/order.h"

namespace finetune {
namespace {

constexpr int64_t kSampledShares = 32;
constexpr double kWorthMentioning = 0.95;  // of the computed tokens, if grouping leaves less

}  // namespace

UpdateSample::UpdateSample(const Packer& packer, Schedule schedule, int replicas)
    : packer_(packer),
      rows_per_rank_((std::min(schedule.size().rows, schedule.epoch_rows()) + replicas - 1) / replicas) {
  const int64_t whole_updates = std::max<int64_t>(schedule.epoch_rows() / schedule.size().rows, 1);
  const int64_t count = std::clamp<int64_t>(kSampledShares / replicas, 1, whole_updates);
  for (int64_t index = 0; index < count; ++index) {
    for (RowList& share : packer.deal(schedule.rows(index * whole_updates / count * schedule.iterations()), replicas)) {
      for (const int64_t example : packer.examples().members(share)) {
        tokens_ += std::ssize(packer.examples()[example].input_ids);
        ++examples_;
      }
      if (!share.empty()) shares_.push_back(std::move(share));
    }
  }
}

int64_t UpdateSample::computed_tokens(const RowList& share, int64_t pass_tokens) const {
  int64_t total = 0;
  for (const RowList& pass : packer_.cut(share, pass_tokens)) total += packer_.tokens(pass);
  return total;
}

Workload UpdateSample::workload() const {
  const Examples& examples = packer_.examples();
  const RowList sorted = packer_.prefixes().sorted(ascending(examples.size()));
  const int64_t common = sorted.size() > 1 ? packer_.prefixes().shared(sorted.front(), sorted.back()) : 0;

  // The whole dataset gives the mean length, and the sample the part of it that is distinct within an update.
  int64_t distinct = 0;
  const int64_t beyond_common = tokens_ - (common * examples_);
  int64_t rows = 0;
  for (const RowList& share : shares_) {
    distinct += packer_.tokens(examples.members(share)) - common;
    rows += std::ssize(share);
  }
  const auto ratio = [](int64_t part, int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(std::max<int64_t>(whole, 1));
  };
  const double mean_row = ratio(examples.tokens() - (common * examples.size()), examples.size());
  return {.rows = ((rows_per_rank_ * examples_) + rows - 1) / rows,
          .mean_row = std::max(mean_row * ratio(distinct, beyond_common), 1.0),
          .shared_prefix = common,
          .repeated_tokens = [=, this](int64_t pass_tokens) {
            int64_t computed = 0;
            for (const RowList& share : shares_) {
              computed += computed_tokens(share, pass_tokens);
              for (const int64_t row : share) {  // a pair that is split also runs forward once more
                if (packer_.splits(row, pass_tokens)) computed += std::ssize(packer_.examples()[row].input_ids);
              }
            }
            return ratio(computed - distinct, std::ssize(shares_));
          }};
}

double UpdateSample::computed_share(int64_t pass_tokens) const {
  int64_t computed = 0;
  for (const RowList& share : shares_) computed += computed_tokens(share, pass_tokens);
  return static_cast<double>(computed) / static_cast<double>(tokens_);
}

SharingForecast forecast_sharing(const Job& job, const UpdateSize& size, const Plan& plan) {
  const auto computed_share = [&](bool grouped) {
    TrainerConfig trainer = job.config.trainer;
    trainer.group_by_prefix = grouped;
    const Schedule schedule(trainer, size, job.epochs);
    return UpdateSample(job.training, schedule, static_cast<int>(size.replicas)).computed_share(plan.pass_tokens());
  };
  const auto [longest, reason] = sharing_limit(job.config, job.setup);
  return {computed_share(job.config.trainer.group_by_prefix), computed_share(true),
          longest_row(job.splits.training) > longest ? reason : "", longest == 0};
}

std::string SharingForecast::describe() const {
  if (off) return fmt::format("prefix sharing: off, since {}", limit);
  std::string text = computed_share < 1
                         ? fmt::format("prefix sharing: about {:.0f}% of the tokens are computed", 100 * computed_share)
                         : "prefix sharing: the rows of an update have little in common";
  if (!limit.empty()) text += fmt::format("; {}, so those share nothing", limit);
  if (computed_share_if_grouped < kWorthMentioning * computed_share) {
    text += fmt::format("; trainer.group_by_prefix: true would change the order of the rows, and compute {:.0f}%",
                        100 * computed_share_if_grouped);
  }
  return text;
}

OrderedJson SharingForecast::to_json() const {
  return {{"computed_share", computed_share},
          {"computed_share_if_grouped", computed_share_if_grouped},
          {"limit", limit.empty() ? OrderedJson() : OrderedJson(limit)}};
}

}  // namespace finetune
