#pragma once

#include "engine/pass_runner.h"

namespace finetune {

// The model as the run began. It is the same base with the adapter's first values, which take the live ones' place
// while it scores.
class Reference {
 public:
  explicit Reference(PassRunner& runner);

  // Uninitialised at first.
  const Tensor& adapter() const { return adapter_; }
  // As PassRunner::score.
  std::optional<ValuesByExample> score(const Packer& packer, std::span<const int64_t> rows, PassMode mode,
                                       double temperature = 1);

  // The sums of each example's log-probabilities, in the set of rows with that name. It scores those of `rows` that it
  // has not met before; others may be NaN. Null if a rank was interrupted.
  const std::vector<double>* sums(const std::string& name, const Packer& packer, std::span<const int64_t> rows,
                                  PassMode mode);

  // A checkpoint keeps the sums: scoring again in other passes would round otherwise.
  NamedTensors state() const;
  void restore(const SafetensorsFile* file);

 private:
  PassRunner& runner_;
  Tensor adapter_;
  std::map<std::string, std::vector<double>> sums_;
};

}  // namespace finetune
