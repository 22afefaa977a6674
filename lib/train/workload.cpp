// The members of Job that estimate a step's work: the memory plan, the load balance, and what prefix sharing saves.

#include "base/log.h"
#include "data/order.h"
#include "generate/generator.h"
#include "objective/reinforcement.h"
#include "train/advice.h"

namespace finetune {
namespace {

constexpr int64_t kSampledShares = 32;
constexpr double kWorthMentioning = 0.95;  // group_by_prefix is advised below this share of the computed tokens

double ratio(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(std::max<int64_t>(whole, 1));
}

// A few steps, spread over the first epoch. A share is one rank's rows in one step.
class StepSample {
 public:
  StepSample(const Packer& packer, Schedule schedule, int replicas)
      : packer_(packer),
        rows_per_rank_((std::min(schedule.size().rows, schedule.epoch_rows()) + replicas - 1) / replicas) {
    const int64_t whole_steps = std::max<int64_t>(schedule.epoch_rows() / schedule.size().rows, 1);
    const int64_t count = std::clamp<int64_t>(kSampledShares / replicas, 1, whole_steps);
    for (int64_t index = 0; index < count; ++index) {
      for (RowList& share : packer.deal(schedule.rows(index * whole_steps / count * schedule.iterations()), replicas)) {
        for (const int64_t example : packer.examples().members(share)) {
          tokens_ += std::ssize(packer.examples()[example].input_ids);
          ++examples_;
        }
        if (!share.empty()) shares_.push_back(std::move(share));
      }
    }
  }

  // The part of the rows' tokens that is computed, in micro-batches of that size.
  double computed_share(int64_t micro_batch_tokens) const {
    return ratio(computed_tokens(micro_batch_tokens), tokens_);
  }

  double mean_row_cost() const {
    double cost = 0;
    double rows = 0;
    for (const RowList& share : shares_) {
      cost += packer_.cost(share);
      rows += static_cast<double>(share.size());
    }
    return cost / rows;
  }

  // What the training rows ask of a plan. The result refers to this sample.
  Workload workload() const {
    const Examples& examples = packer_.examples();
    const RowList sorted = packer_.prefixes().sorted(ascending(examples.size()));
    const int64_t common = sorted.size() > 1 ? packer_.prefixes().shared(sorted.front(), sorted.back()) : 0;

    // The whole dataset gives the mean length. The sample gives the part of that length that is distinct within a step.
    int64_t distinct = 0;
    int64_t rows = 0;
    for (const RowList& share : shares_) {
      distinct += packer_.tokens(examples.members(share)) - common;
      rows += std::ssize(share);
    }
    const double mean_row = ratio(examples.tokens() - (common * examples.size()), examples.size());
    return {.rows = ((rows_per_rank_ * examples_) + rows - 1) / rows,
            .mean_row = std::max(mean_row * ratio(distinct, tokens_ - (common * examples_)), 1.0),
            .shared_prefix = common,
            .repeated_tokens = [distinct, this](int64_t micro_batch_tokens) {
              return ratio(computed_tokens(micro_batch_tokens) + rerun_tokens(micro_batch_tokens) - distinct,
                           std::ssize(shares_));
            }};
  }

 private:
  int64_t computed_tokens(int64_t micro_batch_tokens) const {
    int64_t total = 0;
    for (const RowList& share : shares_)
      for (const RowList& micro_batch : packer_.cut(share, micro_batch_tokens)) total += packer_.tokens(micro_batch);
    return total;
  }

  // A pair that is split over two micro-batches needs one more forward pass.
  int64_t rerun_tokens(int64_t micro_batch_tokens) const {
    int64_t total = 0;
    for (const RowList& share : shares_) {
      for (const int64_t row : share)
        total += packer_.splits(row, micro_batch_tokens) ? std::ssize(packer_.examples()[row].input_ids) : 0;
    }
    return total;
  }

  const Packer& packer_;
  int64_t rows_per_rank_;
  std::vector<RowList> shares_;
  int64_t examples_ = 0;  // in all the shares
  int64_t tokens_ = 0;
};

// Extends a workload of prompts by their sampled answers, each of which may reach max_new_tokens.
void add_sampling(Workload& workload, const Config& config, const Hardware& hardware) {
  const int64_t group = config.trainer.answers_per_prompt();
  workload.cache = cache_for_sampling(config, workload.rows, workload.longest_row);
  workload.other_models = Rewards::bytes(config, hardware, workload.longest_row);
  workload.rows *= group;
  workload.mean_row = (workload.mean_row / static_cast<double>(group)) +
                      static_cast<double>(std::min(config.generation.max_new_tokens.value(), workload.longest_row));
  workload.shared_prefix = 0;
  workload.longest_prefix = workload.longest_row;
  workload.repeated_tokens = {};
}

}  // namespace

Plan Job::plan(const GlobalBatch& size, const std::vector<int64_t>& limits, const std::vector<Host>& hosts,
               std::optional<double> gather_rate, bool shares_gpu) const {
  const int replicas = config.backend.mesh(static_cast<int>(limits.size())).data_ranks();
  const StepSample sample(training, schedule(size), replicas);
  Workload workload = sample.workload();
  workload.pictures = pictures;
  workload.removes = adapter.removes();
  workload.has_reference = config.trainer.has_reference();
  for (const Packer* split : {&training, &validation, &test}) {
    workload.longest_row =
        std::max(workload.longest_row, longest_example(config, setup.architecture, split->examples(), classes));
    workload.longest_prefix = std::max(workload.longest_prefix, split->prefixes().longest());
  }
  // Classification and KTO build further examples, which may share a row's whole prompt.
  if (!classes.empty() || config.trainer.objective().verdicts()) workload.longest_prefix = workload.longest_row;
  workload.cache = evaluation_cache;
  workload.longest_row =
      std::max(workload.longest_row, Generator::refill_length(setup.architecture, evaluation_cache.capacity));
  if (config.trainer.samples_answers()) add_sampling(workload, config, hardware);
  if (config.trainer.pass_tokens.value_or(workload.longest_row) < workload.longest_row)
    log::note("trainer.pass_tokens is raised to {}, which the longest row needs.", workload.longest_row);
  if (!hardware.gpu && config.trainer.offload_base.value_or(false))
    log::note("trainer.offload_base has no effect on a CPU, whose weights are in host memory anyway.");
  return make_plan({config, setup, adapter.layout, workload, limits, hosts,
                    estimate_rates(hardware, setup, config.trainer.deterministic ? std::nullopt : gather_rate),
                    shares_gpu, [this](const PlanRequest& request) { return advise(*this, request); }});
}

double Job::mean_row_cost(const GlobalBatch& size) const {
  return StepSample(training, schedule(size), config.backend.mesh(hardware.ranks).data_ranks()).mean_row_cost();
}

double Job::balance(const GlobalBatch& size) const {
  Schedule schedule = this->schedule(size);
  double work = 0;
  double time = 0;
  for (int64_t step = 0; step < schedule.steps_per_epoch(); ++step) {
    double slowest = 0;
    for (const RowList& share : training.deal(schedule.rows(step), static_cast<int>(size.replicas))) {
      const double cost = training.cost(share);
      slowest = std::max(slowest, cost);
      work += cost;
    }
    time += slowest * static_cast<double>(size.replicas);
  }
  return work / time;
}

SharingForecast Job::forecast_sharing(const GlobalBatch& size, const Plan& plan) const {
  const auto computed_share = [&](bool grouped) {
    TrainerConfig trainer = config.trainer;
    trainer.group_by_prefix = grouped;
    return StepSample(training, {trainer, size, epochs}, static_cast<int>(size.replicas))
        .computed_share(plan.micro_batch_tokens());
  };
  const auto [longest, reason] = sharing_limit(config, setup);
  const double share = computed_share(config.trainer.group_by_prefix);
  const double if_grouped = computed_share(true);
  const std::string limit = longest_row(splits.training) > longest ? reason : "";
  std::string line = share < 1 ? fmt::format("about {:.0f}% of the tokens are computed", 100 * share)
                               : "the rows of a step have little in common";
  if (!limit.empty()) line += fmt::format("; {}, so those share nothing", limit);
  if (if_grouped < kWorthMentioning * share) {
    line += fmt::format("; trainer.group_by_prefix: true would change the order of the rows, and compute {:.0f}%",
                        100 * if_grouped);
  }
  return {"prefix sharing: " + (longest == 0 ? "off, since " + limit : line),
          {{"computed_share", share},
           {"computed_share_if_grouped", if_grouped},
           {"limit", limit.empty() ? OrderedJson() : OrderedJson(limit)}}};
}

}  // namespace finetune
