#include "data/order.h"

#include <bit>
#include <cmath>

#include "base/error.h"

namespace finetune {

// Draws by masking and rejecting, as NumPy does. The standard library's distributions give other numbers.
std::vector<int64_t> RandomState::shuffled(std::vector<int64_t> values) {
  ensure(values.size() <= UINT32_MAX, "a row's index fits 32 bits");
  for (size_t left = values.size(); left > 1; --left) {
    const uint32_t mask = UINT32_MAX >> std::countl_zero(static_cast<uint32_t>(left - 1));
    size_t drawn = left;
    while (drawn >= left) drawn = engine_() & mask;
    std::swap(values[left - 1], values[drawn]);
  }
  return values;
}

Epochs::Epochs(const Config& config, const Prefixes& training)
    : config_(&config), training_(&training), datasets_(config.datasets.size() + 1) {
  const Examples& examples = training.examples();
  for (const int64_t row : examples.rows()) datasets_[examples.tag(row).dataset].rows.push_back(row);
  for (size_t index = 0; index < datasets_.size(); ++index) {
    auto& [rows, visits] = datasets_[index];
    const double weight = index == 0 ? 1 : config.datasets[index - 1].weight;
    visits =
        std::max<int64_t>(std::llround(weight * static_cast<double>(rows.size())), weight > 0 && !rows.empty() ? 1 : 0);
    size_ += visits;
  }
}

RowList Epochs::order(int64_t epoch, int64_t step_rows, bool grouped) const {
  const int64_t seed = config_->random_seed + epoch;
  RandomState draws(~seed);
  RowList all;
  for (const auto& [rows, visits] : datasets_) {
    if (visits == 0) continue;
    for (int64_t copy = 0; copy < visits / std::ssize(rows); ++copy) extend(all, rows);
    if (visits % std::ssize(rows) == 0) continue;
    RowList drawn = draws.shuffled(rows);
    drawn.resize(visits % std::ssize(rows));
    std::ranges::sort(drawn);
    extend(all, drawn);
  }
  const bool shuffles = config_->trainer.should_shuffle;
  if (grouped) return training_->grouped_order(all, step_rows, shuffles ? std::optional(seed) : std::nullopt);
  return shuffles ? RandomState(seed).shuffled(std::move(all)) : all;
}

}  // namespace finetune
