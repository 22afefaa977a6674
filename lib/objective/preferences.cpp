#include "objective/preferences.h"

#include <ATen/ops/tensor.h>

#include "data/encode/feedback.h"
#include "data/order.h"
#include "objective/evaluation.h"

namespace finetune {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
// -log sigmoid(x), whose derivative is -sigmoid(-x).
double logistic_loss(double x) { return std::max(-x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

double log_ratio(const ScoredAnswer& answer) { return answer.score - answer.reference; }
double mean(const ScoredAnswer& answer) { return answer.score / answer.labels; }

// Adds the supervised loss on the chosen answer: minus the answer's score, divided by its number of labels or by the
// step's mean number.
RowLoss with_sft(RowLoss result, const PreferenceConfig& settings, const ScoredAnswer& chosen,
                 const PreferenceBatch& batch, double own_weight = 0) {
  const double weight = (settings.sft_weight + own_weight) *
                        (settings.sft_by_answer ? 1 / chosen.labels : batch.rows / batch.chosen_labels);
  result.loss -= weight * chosen.score;
  result.d_chosen -= weight;
  return result;
}

enum PreferenceSum : size_t { kLossSum, kAgreedSum, kMarginSum };
using PreferenceSums = std::array<double, Objective::kSums>;

void add_row(const RowLoss& row, double times, PreferenceSums& sums) {
  sums[kLossSum] += times * row.loss;
  sums[kAgreedSum] += row.margin > 0 ? times : 0;
  sums[kMarginSum] += times * row.margin;
}

bool is_disliked(Role role) { return role == Role::Rejected || role == Role::Undesirable; }

// KTO's partner for each row: the nearest different row before it, wrapping around. In a step with one distinct row,
// the partner is the previous row in the data. Empty if the data has no other row.
RowList rows_before(const RowList& rows, const Examples& examples) {
  const auto other = std::find_if(rows.rbegin(), rows.rend(), [&](int64_t row) { return row != rows.front(); });
  int64_t before = other != rows.rend() ? *other : (rows.front() + examples.size() - 1) % examples.size();
  if (examples.tag(before).role == Role::Rejected) --before;
  if (before == rows.front()) return {};
  RowList partners;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i > 0 && rows[i] != rows[i - 1]) before = rows[i - 1];
    partners.push_back(before);
  }
  return partners;
}

class PreferenceObjective final : public Objective {
 public:
  PreferenceObjective(ObjectiveSetup setup, PreferenceLoss* loss) : setup_(std::move(setup)), loss_(loss) {
    if (trainer_.has_reference()) reference_.emplace(setup_.runner);
  }

  std::optional<Effort> accumulate(int64_t /*step*/, std::span<const int64_t> rows, double loss_scale,
                                   const Tensor& sums) override {
    MicroBatchRunner& runner = setup_.runner;
    const Packer& packer = setup_.training;
    const Examples& examples = packer.examples();
    const Split step{"updates", packer, {rows.begin(), rows.end()}};  // the name is stored in checkpoints
    // A row that a mixture repeats is computed once. A pair that exceeds a micro-batch is first scored without
    // gradients, since its loss needs both answers.
    std::map<int64_t, double> times;
    RowList distinct;
    RowList too_long;
    for (const int64_t row : rows) {
      if (++times[row] > 1) continue;
      distinct.push_back(row);
      if (packer.splits(row, runner.model().setup().micro_batch_tokens)) too_long.push_back(row);
    }
    const std::optional<PreferenceBatch> batch = describe(step, ForwardMode::like_training());
    const std::vector<double>* reference =
        batch ? reference_sums(step, distinct, ForwardMode::like_training()) : nullptr;
    const auto known =
        reference != nullptr ? runner.score(packer, too_long, ForwardMode::like_training()) : std::nullopt;
    if (!batch || !known) return std::nullopt;

    PreferenceSums own{};
    const auto differentiate = [&](const ValuesByExample& values) {
      ValuesByExample derivatives;
      for (const auto& [example, labels] : values) {
        const Role role = examples.tag(example).role;
        const int64_t row = role == Role::Rejected ? example - 1 : example;
        const RowLoss loss = loss_(trainer_.preference,
                                   scored(examples, row, known->contains(row) ? *known : values, *reference), *batch);
        if (example == row) add_row(loss, times[row], own);
        const double slope =
            (is_disliked(role) ? loss.d_rejected : loss.d_chosen) * times[row] * loss_scale / batch->rows;
        const std::vector<float> each(labels.scalars.size(), static_cast<float>(slope));
        derivatives[example] = {each, each};  // the model has one of the two heads
      }
      return derivatives;
    };
    const Work work = runner.prepare(packer, distinct);
    runner.run(work, ForwardMode::training_with(0), HostLoss(differentiate));
    sums.add_(at::tensor(own, at::kDouble).to(sums.options()));

    Effort effort{work.rows, 0, work.computed_tokens, std::ssize(rows)};
    effort.rows[0] += std::ssize(rows) - std::ssize(distinct);
    for (const int64_t example : examples.members(rows)) effort.tokens += std::ssize(examples[example].input_ids);
    return effort;
  }

  Json metrics(std::span<const double> means) const override {
    return {{"preference_accuracy", means[kAgreedSum]}, {"margin", means[kMarginSum]}};
  }

  // The whole split counts as one step.
  std::optional<Json> evaluate(const Split& split) override {
    const Examples& examples = split.packer.examples();
    const ForwardMode mode = ForwardMode::evaluation();
    const std::optional<PreferenceBatch> batch = describe(split, mode);
    if (!batch) return std::nullopt;
    PreferenceSums sums{};
    MeanLoss mean;
    double pairs = 0;
    double likelier = 0;
    const bool finished = for_blocks(split, [&](std::span<const int64_t> rows) {
      const std::vector<double>* reference = reference_sums(split, rows, mode);
      const auto values = reference != nullptr ? setup_.runner.score(split.packer, rows, mode) : std::nullopt;
      if (!values) return false;
      for (const int64_t row : rows) {
        const ScoredRow answers = scored(examples, row, *values, *reference);
        const RowLoss loss = loss_(trainer_.preference, answers, *batch);
        add_row(loss, 1, sums);
        mean.add(examples.tag(row).dataset, loss.loss, 1);
        if (!answers.chosen || !answers.rejected) continue;
        ++pairs;
        likelier += answers.chosen->score > answers.rejected->score ? 1 : 0;
      }
      return true;
    });
    if (!finished) return std::nullopt;
    Json scores = mean.to_json(setup_.config);
    for (double& sum : sums) sum /= batch->rows;
    scores.update(metrics(sums));
    if (pairs > 0 && !trainer_.objective().reward_model()) scores["likelihood_accuracy"] = likelier / pairs;
    return scores;
  }

  Tensor reference() const override { return reference_ ? reference_->adapter() : Tensor(); }
  NamedTensors state() const override { return reference_ ? reference_->state() : NamedTensors(); }
  void restore(const SafetensorsFile* file) override {
    if (reference_) reference_->restore(file);
  }

 private:
  std::optional<PreferenceBatch> describe(const Split& split, ForwardMode mode) {
    const Examples& examples = split.packer.examples();
    const std::optional<double> kl = trainer_.objective().verdicts() ? estimate_kl(split, mode) : 0;
    if (!kl) return std::nullopt;
    PreferenceBatch batch{.rows = static_cast<double>(split.rows.size()), .kl = *kl};
    for (const int64_t row : split.rows) {
      batch.answers += examples.is_pair(row) ? 2 : 1;
      batch.chosen_labels += static_cast<double>(count_labels(examples[row]));
    }
    return batch;
  }

  // KTO's estimate: the mean log-ratio of policy to reference, with each prompt joined to another row's answers.
  std::optional<double> estimate_kl(const Split& split, ForwardMode mode) {
    const Examples& examples = split.packer.examples();
    const int64_t max_length = setup_.config.max_length(setup_.runner.model().setup().architecture.context);
    const RowList partners = rows_before(split.rows, examples);
    if (partners.empty()) return 0;
    size_t next = 0;
    double total = 0;
    double answers = 0;
    const bool finished = for_blocks(split, [&](std::span<const int64_t> rows) {
      ExamplesBuilder builder;
      for (const int64_t row : rows) {
        const TokenIds prompt = question_of(examples[row]).prompt;
        for (const int64_t answer : examples.members(std::array{partners[next++]}))
          add_answered(prompt, question_of(examples[answer]).answer, builder, max_length);
      }
      const Packer mismatched = split.packer.with(std::move(builder).finish());
      const RowList all = ascending(mismatched.examples().size());
      const auto policy = setup_.runner.score(mismatched, all, mode);
      const auto reference = policy ? reference_.value().score(mismatched, all, mode) : std::nullopt;
      if (!policy || !reference) return false;
      for (const int64_t index : all)
        total += total_of(policy->at(index).log_probabilities) - total_of(reference->at(index).log_probabilities);
      answers += static_cast<double>(all.size());
      return true;
    });
    return finished ? std::optional(std::max(total / answers, 0.0)) : std::nullopt;
  }

  // As Reference::sums, but empty if the loss has no reference model.
  const std::vector<double>* reference_sums(const Split& split, std::span<const int64_t> rows, ForwardMode mode) {
    static const std::vector<double> none;
    return reference_ ? reference_->sums(split.thorough ? "evaluate" : split.name, split.packer, rows, mode) : &none;
  }

  ScoredRow scored(const Examples& examples, int64_t row, const ValuesByExample& values,
                   const std::vector<double>& reference) const {
    ScoredRow result{.wanted_margin = margin_of(examples.tag(row))};
    for (const int64_t example : examples.members(std::array{row})) {
      const LabelValues& own = values.at(example);
      (is_disliked(examples.tag(example).role) ? result.rejected : result.chosen) = {
          total_of(trainer_.objective().reward_model() ? own.scalars : own.log_probabilities),
          reference.empty() ? 0 : reference[example], static_cast<double>(own.scalars.size())};
    }
    return result;
  }

  ObjectiveSetup setup_;
  const TrainerConfig& trainer_ = setup_.config.trainer;
  PreferenceLoss* loss_;
  std::optional<Reference> reference_;
};

}  // namespace

RowLoss dpo_loss(const PreferenceConfig& settings, const ScoredRow& row, const PreferenceBatch& batch) {
  const ScoredAnswer& chosen = row.chosen.value();
  const ScoredAnswer& rejected = row.rejected.value();
  const double beta = settings.dpo_beta;
  const double margin = beta * (log_ratio(chosen) - log_ratio(rejected));
  if (settings.ipo) {
    const double gap = (log_ratio(chosen) / chosen.labels) - (log_ratio(rejected) / rejected.labels) - (1 / (2 * beta));
    return with_sft({gap * gap, 2 * gap / chosen.labels, -2 * gap / rejected.labels, margin}, settings, chosen, batch);
  }
  const double flipped = settings.dpo_label_smoothing;
  const double loss = ((1 - flipped) * logistic_loss(margin)) + (flipped * logistic_loss(-margin));
  const double slope = beta * (sigmoid(margin) - (1 - flipped));
  return with_sft({loss, slope, -slope, margin}, settings, chosen, batch);
}

RowLoss simpo_loss(const PreferenceConfig& settings, const ScoredRow& row, const PreferenceBatch& batch) {
  const ScoredAnswer& chosen = row.chosen.value();
  const ScoredAnswer& rejected = row.rejected.value();
  const double margin = settings.simpo_beta * (mean(chosen) - mean(rejected));
  const double loss = logistic_loss(margin - settings.simpo_gamma);
  const double slope = -settings.simpo_beta * sigmoid(settings.simpo_gamma - margin);
  return with_sft({loss, slope / chosen.labels, -slope / rejected.labels, margin}, settings, chosen, batch);
}

// With p = exp(mean), the log-odds are mean - log(1 - p), and their derivative is 1 / (1 - p). `doubt` is 1 - p.
RowLoss orpo_loss(const PreferenceConfig& settings, const ScoredRow& row, const PreferenceBatch& batch) {
  const ScoredAnswer& chosen = row.chosen.value();
  const ScoredAnswer& rejected = row.rejected.value();
  const auto doubt = [](const ScoredAnswer& answer) { return std::max(-std::expm1(mean(answer)), 1e-7); };
  const double odds = mean(chosen) - mean(rejected) - std::log(doubt(chosen) / doubt(rejected));
  const double slope = -settings.orpo_beta * sigmoid(-odds);
  const RowLoss result{settings.orpo_beta * logistic_loss(odds), slope / (doubt(chosen) * chosen.labels),
                       -slope / (doubt(rejected) * rejected.labels),
                       settings.orpo_beta * (mean(chosen) - mean(rejected))};
  return with_sft(result, settings, chosen, batch, /*own_weight=*/1);
}

RowLoss kto_loss(const PreferenceConfig& settings, const ScoredRow& row, const PreferenceBatch& batch) {
  RowLoss result;
  // `sign` is 1 for a desirable answer and -1 for an undesirable answer. Returns the derivative.
  const auto add = [&](const ScoredAnswer& answer, double sign, double weight) {
    const double beta = sign * settings.kto_beta;
    const double loss = sigmoid(beta * (batch.kl - log_ratio(answer)));
    weight *= batch.rows / batch.answers;
    result.loss += weight * loss;
    result.margin += beta * log_ratio(answer);
    return -beta * weight * loss * (1 - loss);
  };
  if (row.chosen) result.d_chosen = add(*row.chosen, 1, settings.desirable_weight);
  if (row.rejected) result.d_rejected = add(*row.rejected, -1, settings.undesirable_weight);
  return result;
}

RowLoss bradley_terry_loss(const PreferenceConfig& /*settings*/, const ScoredRow& row,
                           const PreferenceBatch& /*batch*/) {
  const double margin = row.chosen.value().score - row.rejected.value().score;
  const double wanted = row.wanted_margin;
  return {logistic_loss(margin - wanted), -sigmoid(wanted - margin), sigmoid(wanted - margin), margin};
}

std::unique_ptr<Objective> make_preferences(const ObjectiveSetup& setup, PreferenceLoss* loss) {
  return std::make_unique<PreferenceObjective>(setup, loss);
}

}  // namespace finetune
