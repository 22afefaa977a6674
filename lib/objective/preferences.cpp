#include "objective/preferences.h"

#include <ATen/ops/tensor.h>

#include "data/encode/preferences.h"
#include "data/split/order.h"
#include "objective/evaluation.h"

namespace finetune {
namespace {

enum PreferenceSum : size_t { kLossSum, kMetSum, kMarginSum };
using PreferenceSums = std::array<double, Objective::kSums>;

void add_row(const RowLoss& row, double times, PreferenceSums& sums) {
  sums[kLossSum] += times * row.loss;
  sums[kMetSum] += row.margin > 0 ? times : 0;
  sums[kMarginSum] += times * row.margin;
}

bool is_disliked(Role role) { return role == Role::Rejected || role == Role::Undesirable; }

// For each of the rows, the last other one before it; the first comes after the last. An update of one row takes the
// row before it in the data. Empty if there is no other row at all.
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

}  // namespace

PreferenceObjective::PreferenceObjective(ObjectiveSetup setup)
    : setup_(std::move(setup)), trainer_(setup_.config.trainer) {
  if (trainer_.has_reference()) reference_.emplace(setup_.runner);
}

void PreferenceObjective::restore(const SafetensorsFile* file) {
  if (reference_) reference_->restore(file);
}

std::optional<PreferenceBatch> PreferenceObjective::describe(const Split& split, PassMode mode) {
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

// The mean log-ratio to the reference, where each prompt gets the answers of another row.
std::optional<double> PreferenceObjective::estimate_kl(const Split& split, PassMode mode) {
  const Examples& examples = split.packer.examples();
  const int64_t max_length = setup_.config.max_length(setup_.runner.model().setup().architecture.context);
  const RowList partners = rows_before(split.rows, examples);
  if (partners.empty()) return 0;
  size_t next = 0;
  double total = 0;
  double answers = 0;
  const bool whole = for_blocks(split, [&](std::span<const int64_t> rows) {
    ExamplesBuilder builder;
    for (const int64_t row : rows) {
      const TokenIds prompt = question_of(examples[row]).prompt;
      for (const int64_t answer : examples.members(std::array{partners[next++]})) {
        add_answered(prompt, question_of(examples[answer]).answer, builder, max_length);
      }
    }
    const Packer mismatched = split.packer.with(std::move(builder).finish());
    const RowList all = ascending(mismatched.examples().size());
    const auto now = setup_.runner.score(mismatched, all, mode);
    const auto then = now ? reference_.value().score(mismatched, all, mode) : std::nullopt;
    if (!now || !then) return false;
    for (const int64_t index : all) {
      total += total_of(now->at(index).log_probabilities) - total_of(then->at(index).log_probabilities);
    }
    answers += static_cast<double>(all.size());
    return true;
  });
  return whole ? std::optional(std::max(total / answers, 0.0)) : std::nullopt;
}

// Empty if the loss has no reference.
const std::vector<double>* PreferenceObjective::reference_sums(const Split& split, std::span<const int64_t> rows,
                                                               PassMode mode) {
  static const std::vector<double> none;
  return reference_ ? reference_->sums(split.thorough ? "evaluate" : split.name, split.packer, rows, mode) : &none;
}

ScoredRow PreferenceObjective::scored(const Examples& examples, int64_t row, const ValuesByExample& values,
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

std::optional<Effort> PreferenceObjective::accumulate(int64_t /*update*/, std::span<const int64_t> rows,
                                                      double loss_scale, const Tensor& sums) {
  PassRunner& runner = setup_.runner;
  const Packer& packer = setup_.training;
  const Examples& examples = packer.examples();
  const Split update{"updates", packer, {rows.begin(), rows.end()}};
  // A row that a mixture repeats is computed once. A pair that no pass can hold is scored first, without gradients.
  std::map<int64_t, double> times;
  RowList distinct;
  RowList too_long;
  for (const int64_t row : rows) {
    if (++times[row] > 1) continue;
    distinct.push_back(row);
    if (packer.splits(row, runner.model().setup().pass_tokens)) too_long.push_back(row);
  }
  const std::optional<PreferenceBatch> batch = describe(update, PassMode::like_training());
  const std::vector<double>* reference = batch ? reference_sums(update, distinct, PassMode::like_training()) : nullptr;
  const auto known = reference != nullptr ? runner.score(packer, too_long, PassMode::like_training()) : std::nullopt;
  if (!batch || !known) return std::nullopt;

  PreferenceSums own{};
  const auto differentiate = [&](const ValuesByExample& values) {
    ValuesByExample derivatives;
    for (const auto& [example, labels] : values) {
      const Role role = examples.tag(example).role;
      const int64_t row = role == Role::Rejected ? example - 1 : example;
      const RowLoss loss =
          preference_loss(trainer_, scored(examples, row, known->contains(row) ? *known : values, *reference), *batch);
      if (example == row) add_row(loss, times[row], own);
      const double slope =
          (is_disliked(role) ? loss.d_rejected : loss.d_chosen) * times[row] * loss_scale / batch->rows;
      const std::vector<float> each(labels.scalars.size(), static_cast<float>(slope));
      derivatives[example] = {each, each};  // the model has one of the two heads
    }
    return derivatives;
  };
  const Work work = runner.prepare(packer, distinct);
  runner.run(work, PassMode::training_with(0), HostLoss(differentiate));
  sums.add_(at::tensor(own, at::kDouble).to(sums.options()));

  Effort effort{work.rows, 0, work.computed_tokens, std::ssize(rows)};
  effort.rows[0] += std::ssize(rows) - std::ssize(distinct);
  for (const int64_t example : examples.members(rows)) effort.tokens += std::ssize(examples[example].input_ids);
  return effort;
}

Json PreferenceObjective::metrics(std::span<const double> means) const {
  return {{"preference_accuracy", means[kMetSum]}, {"margin", means[kMarginSum]}};
}

// The split counts as one update.
std::optional<Json> PreferenceObjective::evaluate(const Split& split) {
  const Examples& examples = split.packer.examples();
  const std::optional<PreferenceBatch> batch = describe(split, PassMode::evaluation());
  PreferenceSums sums{};
  MeanLoss mean;
  double pairs = 0;
  double likelier = 0;
  const bool whole = batch && for_blocks(split, [&](std::span<const int64_t> rows) {
                       const std::vector<double>* reference = reference_sums(split, rows, PassMode::evaluation());
                       const auto values = reference != nullptr
                                               ? setup_.runner.score(split.packer, rows, PassMode::evaluation())
                                               : std::nullopt;
                       if (!values) return false;
                       for (const int64_t row : rows) {
                         const ScoredRow answers = scored(examples, row, *values, *reference);
                         const RowLoss loss = preference_loss(trainer_, answers, batch.value());
                         add_row(loss, 1, sums);
                         mean.add(examples.tag(row).dataset, loss.loss, 1);
                         if (!answers.chosen || !answers.rejected) continue;
                         ++pairs;
                         likelier += answers.chosen->score > answers.rejected->score ? 1 : 0;
                       }
                       return true;
                     });
  if (!whole) return std::nullopt;
  Json scores = mean.to_json(setup_.config);
  for (double& sum : sums) sum /= batch.value().rows;
  scores.update(metrics(sums));
  if (pairs > 0 && !trainer_.objective().reward_model()) scores["likelihood_accuracy"] = likelier / pairs;
  return scores;
}

}  // namespace finetune
