#pragma once

#include <random>

#include "config/config.h"
#include "data/lists.h"
#include "data/prefixes.h"

// The order in which rows are trained.
namespace finetune {

// NumPy's RandomState, which orders and splits rows in Ludwig: the same seed picks the same rows here.
class RandomState {
 public:
  explicit RandomState(int64_t seed) : engine_(static_cast<uint32_t>(seed)) {}

  std::vector<int64_t> shuffled(std::vector<int64_t> values);
  std::vector<int64_t> permutation(int64_t size) { return shuffled(ascending(size)); }

 private:
  std::mt19937 engine_;
};

// Which training rows each epoch has, and in what order. All epochs have the same size.
class Epochs {
 public:
  Epochs() = default;
  // Keeps references to both arguments.
  Epochs(const Config& config, const Prefixes& training);

  int64_t size() const { return size_; }
  // `epoch` counts from 0. `grouped` is trainer.group_by_prefix.
  RowList order(int64_t epoch, int64_t step_rows, bool grouped) const;

 private:
  struct Dataset {
    RowList rows;
    int64_t visits;  // how many of its rows an epoch has, with repeats
  };

  const Config* config_ = nullptr;
  const Prefixes* training_ = nullptr;
  std::vector<Dataset> datasets_;  // by Tag::dataset
  int64_t size_ = 0;
};

}  // namespace finetune
