#pragma once

#include "model/model.h"

namespace finetune {

// Runs the largest pass on the meta device. This is the code that will run, so the sizes are exact.
class Rehearsal {
 public:
  Rehearsal(const ModelSetup& setup, const AdapterLayout& adapter) : model_(setup, adapter, at::kMeta, {}, nullptr) {}

  const AdapterLayout& adapter() const { return model_.adapter_; }
  // `setup` may differ from the first in how it cuts and recomputes passes.
  Footprint measure(const ModelSetup& setup);

 private:
  bool repeats_the_last(int64_t layer) const;

  Model model_;
};

}  // namespace finetune
