#pragma once

#include "base/json.h"
#include "data/encode/classes.h"
#include "engine/micro_batch_runner.h"
#include "generate/stepper.h"

namespace finetune {

// The size of a step, over all ranks.
struct Effort {
  std::vector<int64_t> rows;  // by rank
  int64_t tokens = 0;
  int64_t computed_tokens = 0;  // a shared prefix counts once
  int64_t terms = 0;            // the loss is a mean over this many labels, or rows
};

// Rows to evaluate on.
struct Split {
  std::string name;
  const Packer& packer;
  RowList rows;
  bool thorough = false;  // for `finetune evaluate`: with a progress bar, and the metrics that cost extra
};

// A failure that all ranks meet together, between steps, so that the run can still save a checkpoint.
struct ObjectiveError : Error {
  using Error::Error;
};

// Turns a step's rows into a gradient, and held-out rows into metrics. The results do not depend on the number of ranks
// or on packing. All ranks make the same calls, and get no value if any rank was interrupted.
class Objective {
 public:
  static constexpr int64_t kSums = 8;

  virtual ~Objective() = default;

  // Adds this rank's part of the scaled gradient to the model's gradient. `sums` is float32 [kSums] on the device:
  // sums[0] gets the loss's terms, and the rest get what `metrics` needs. After an overflow, the same step is repeated.
  virtual std::optional<Effort> accumulate(int64_t step, std::span<const int64_t> rows, double loss_scale,
                                           const Tensor& sums) = 0;
  // Does the next step's host work while the device finishes the current step.
  virtual void look_ahead(int64_t /*step*/, std::span<const int64_t> /*rows*/) {}
  // A step's metrics besides the loss. `means` are the sums over all ranks, divided by Effort::terms.
  virtual Json metrics(std::span<const double> /*means*/) const { return Json::object(); }
  // The result has `loss`, and for a mixture each dataset's loss under `datasets`.
  virtual std::optional<Json> evaluate(const Split& split) = 0;

  // The reference model's adapter, if the loss has a reference model. The caller fills this tensor, on the device.
  virtual Tensor reference() const { return {}; }
  // The objective's part of a checkpoint, on the host. Only rank 0 has a file to restore from.
  virtual NamedTensors state() const { return {}; }
  virtual void restore(const SafetensorsFile* /*file*/) {}
};

struct ObjectiveSetup {
  const Config& config;
  MicroBatchRunner& runner;
  const Packer& training;  // may have no rows, if there will be no steps
  Classes classes;
  ModelText text;
  std::set<int32_t> taught;  // the special tokens that belong to an answer's text
  BorrowedModel borrowed;    // the runner's model
};

// The objective that trainer.type names.
std::unique_ptr<Objective> make_objective(const ObjectiveSetup& setup);
// The mean cross-entropy over the labels. A classifier trains with the same loss, and has further metrics.
std::unique_ptr<Objective> make_supervised(const ObjectiveSetup& setup);

// For the planner: the length of the longest sequence that the objective will build from these examples.
int64_t longest_example(const Config& config, const Architecture& model, const Examples& examples,
                        const Classes& classes);

}  // namespace finetune
