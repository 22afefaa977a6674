#include "score/statistics.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>

namespace finetune {
namespace {

constexpr double kConfidence = 0.95;
constexpr double kNormalQuantile = 1.959963984540054;

// P(|T| < t) for Student's T, as a finite series in the angle atan(t / sqrt(degrees)). Abramowitz and Stegun, 26.7.3-4.
double student_within(double angle, int64_t degrees) {
  const bool odd = degrees % 2 == 1;
  const double cosine = std::cos(angle);
  double term = odd ? cosine : 1;
  double series = 0;
  for (int64_t power = odd ? 1 : 0; power <= degrees - 2; power += 2) {
    series += term;
    term *= cosine * cosine * static_cast<double>(power + 1) / static_cast<double>(power + 2);
  }
  return odd ? (angle + (std::sin(angle) * series)) * 2 / std::numbers::pi : std::sin(angle) * series;
}

double student_quantile(int64_t degrees) {
  double low = 0;
  double high = std::numbers::pi / 2;
  while (high - low > 1e-13) {
    const double middle = (low + high) / 2;
    (student_within(middle, degrees) < kConfidence ? low : high) = middle;
  }
  return std::sqrt(degrees) * std::tan(low);
}

// The variance of the mean, with each row as one draw, before Bessel's correction.
double variance_of_mean(const Observations& values) {
  double squares = 0;
  for (const auto& [row, total] : values.by_row) squares += std::pow(total.sum - (values.mean() * total.answers), 2);
  return squares / (values.all.answers * values.all.answers);
}

double standard_error(const Observations& values) {
  const auto rows = static_cast<double>(values.by_row.size());
  return std::sqrt(variance_of_mean(values) * rows / (rows - 1));
}

// The answers count as the number of independent answers that would give the same variance.
std::array<double, 2> wilson_interval(const Observations& values) {
  const double share = values.mean();
  const double variance = variance_of_mean(values);
  const double count = variance > 0 ? std::min(share * (1 - share) / variance, values.all.answers)
                                    : static_cast<double>(values.by_row.size());
  const double weight = kNormalQuantile * kNormalQuantile / count;
  const double centre = (share + (weight / 2)) / (1 + weight);
  const double radius = std::sqrt((weight * share * (1 - share)) + (weight * weight / 4)) / (1 + weight);
  return {std::clamp(centre - radius, 0.0, share), std::clamp(centre + radius, share, 1.0)};
}

// The chance that fair coins fall at least this unevenly.
double sign_test(int64_t gains, int64_t losses) {
  const auto count = static_cast<double>(gains + losses);
  double log_chance = -count * std::numbers::ln2;
  double tail = 0;
  for (int64_t k = 0; k <= std::min(gains, losses); ++k) {
    tail += std::exp(log_chance);
    log_chance += std::log((count - static_cast<double>(k)) / static_cast<double>(k + 1));
  }
  return std::min(2 * tail, 1.0);
}

}  // namespace

void Observations::add(int64_t row, double value) {
  for (RowTotal* total : {&by_row[row], &all}) *total = {total->sum + value, total->answers + 1};
  binary = binary && (value == 0 || value == 1);
}

std::array<double, 2> interval_of(const Observations& values, bool bounded) {
  if (values.binary) return wilson_interval(values);
  if (values.by_row.size() < 2) return bounded ? std::array{0.0, 1.0} : std::array<double, 2>{NAN, NAN};
  const double radius = student_quantile(std::ssize(values.by_row) - 1) * standard_error(values);
  const std::array ends = {values.mean() - radius, values.mean() + radius};
  return bounded ? std::array{std::max(ends[0], 0.0), std::min(ends[1], 1.0)} : ends;
}

double p_value_of(const Observations& differences) {
  std::set<double> sizes;
  int64_t gains = 0;
  int64_t losses = 0;
  for (const auto& [row, total] : differences.by_row) {
    if (total.sum == 0) continue;
    sizes.insert(std::abs(total.sum));
    ++(total.sum > 0 ? gains : losses);
  }
  if (sizes.size() <= 1) return sign_test(gains, losses);
  const int64_t degrees = std::ssize(differences.by_row) - 1;
  const double angle = std::atan2(std::abs(differences.mean()), standard_error(differences) * std::sqrt(degrees));
  return std::max(1 - student_within(angle, degrees), 0.0);
}

}  // namespace finetune
