#pragma once

#include "base/json.h"
#include "data/encode/classes.h"
#include "engine/pass_runner.h"
#include "generate/stepper.h"

namespace finetune {

// What an update took, over all ranks.
struct Effort {
  std::vector<int64_t> rows;  // by rank
  int64_t tokens = 0;
  int64_t computed_tokens = 0;
  int64_t terms = 0;  // that its loss is the mean of: labels, or rows
};

// Rows to evaluate on.
struct Split {
  std::string name;
  const Packer& packer;
  RowList rows;
  bool thorough = false;  // for `finetune evaluate`: with a progress bar, and scores that cost extra
};

// A failure that all ranks meet together, between updates, so that the run can still save a checkpoint.
struct ObjectiveError : Error {
  using Error::Error;
};

// What is learned: it turns an update's rows into a gradient, and held-out rows into scores. Its results do not depend
// on the ranks or on packing. All ranks make the same calls, and get no value if any of them was interrupted.
class Objective {
 public:
  static constexpr int64_t kSums = 8;

  virtual ~Objective() = default;

  // Adds this rank's part of the scaled gradient to the model's. `sums` is float32 [kSums], on the device: it adds the
  // loss's terms to the first, and what `metrics` needs to the others. After an overflow, the same update comes again.
  virtual std::optional<Effort> accumulate(int64_t update, std::span<const int64_t> rows, double loss_scale,
                                           const Tensor& sums) = 0;
  // Host work for the next update, while the device finishes this one.
  virtual void look_ahead(int64_t /*update*/, std::span<const int64_t> /*rows*/) {}
  // What the update's event says besides the loss. `means` are the sums over all ranks, divided by the terms.
  virtual Json metrics(std::span<const double> /*means*/) const { return Json::object(); }

  // With `loss`, and for a mixture with each dataset's under `datasets`.
  virtual std::optional<Json> evaluate(const Split& split) = 0;

  // The adapter as the run began, if the loss refers to that. It is on the device, and the caller fills it.
  virtual Tensor reference() const { return {}; }
  // What else a checkpoint holds, on the host. Only rank 0 has a file to restore it from.
  virtual NamedTensors state() const { return {}; }
  virtual void restore(const SafetensorsFile* /*file*/) {}
};

struct ObjectiveSetup {
  const Config& config;
  PassRunner& runner;
  const Packer& training;  // need not have rows, if there are no updates
  Classes classes;
  ModelText text;
  std::set<int32_t> taught;  // the special tokens that belong to an answer's text
  BorrowedModel borrowed;    // the runner's
};

std::unique_ptr<Objective> make_objective(const ObjectiveSetup& setup);

// The longest example that the objective makes of these, for the planner.
int64_t longest_example(const Config& config, const Architecture& model, const Examples& examples,
                        const Classes& classes);

}  // namespace finetune
