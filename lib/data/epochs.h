#pragma once

#include "config/config.h"
#include "data/prefixes.h"

namespace finetune {

// Which training rows each epoch has, and in what order. All epochs have the same size.
class Epochs {
 public:
  Epochs() = default;
  // Both outlive it.
  Epochs(const Config& config, const Prefixes& training);

  int64_t size() const { return size_; }
  // `epoch` counts from 0. `grouped` is trainer.group_by_prefix.
  RowList order(int64_t epoch, int64_t update_rows, bool grouped) const;

 private:
  struct Dataset {
    RowList rows;
    int64_t visits;  // in an epoch
  };

  const Config* config_ = nullptr;
  const Prefixes* training_ = nullptr;
  std::vector<Dataset> datasets_;  // by Tag::dataset
  int64_t size_ = 0;
};

}  // namespace finetune
