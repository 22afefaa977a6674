#pragma once

#include <array>
#include <cstdint>
#include <map>

// How far a score could be from its value on endless rows of the same kind. A conversation's answers are not
// independent of each other, so the unit of chance is the row.
namespace finetune {

struct RowTotal {
  double sum = 0;
  double answers = 0;
};

struct Observations {
  void add(int64_t row, double value);
  double mean() const { return all.sum / all.answers; }

  std::map<int64_t, RowTotal> by_row;
  RowTotal all;
  bool binary = true;  // every value is 0 or 1
};

// A 95% interval for the mean: Wilson's for a share of right answers, and otherwise Student's. `bounded` values lie
// from 0 to 1. One row of unbounded values gives NaN.
std::array<double, 2> interval_of(const Observations& values, bool bounded);

// The two-sided p-value that paired differences have a mean of 0. The test is exact (McNemar's) where the rows that
// differ all differ by the same amount, and is otherwise the paired t-test.
double p_value_of(const Observations& differences);

}  // namespace finetune
