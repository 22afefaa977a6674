#pragma once

#include "engine/placement.h"
#include "engine/plan.h"

namespace finetune {

// This rank's micro-batches for some rows.
struct Work {
  std::vector<MicroBatch> micro_batches;
  int64_t rounds = 0;  // under fsdp, the most micro-batches of any rank of this replica: they all gather that often
  // Over all ranks.
  std::vector<int64_t> rows;  // by rank; in a pipeline, all count for the first stage
  int64_t tokens = 0;
  int64_t computed_tokens = 0;
  int64_t labels = 0;
};

// Runs micro-batches on all ranks. `local` is the case of one stage and one shard; `fsdp` has shards, and `pipeline`
// stages. Afterwards the sum over the ranks of the gradients, and of the loss, is that of all the rows.
class MicroBatchRunner {
 public:
  // The ranks' links are open. While `interrupted` says so, work is dropped as fast as the ranks can stay in step.
  MicroBatchRunner(Model& model, const Placement& place, const Plan& plan, std::function<bool()> interrupted);

  Work prepare(const Packer& packer, std::span<const int64_t> rows) const;
  void run(const Work& work, ForwardMode mode, const LossFunction& loss);
  // Gives every rank the values of all these rows' examples, of which none may be repeated. Nothing, on every rank, if
  // any was interrupted.
  std::optional<ValuesByExample> score(const Packer& packer, std::span<const int64_t> rows, ForwardMode mode,
                                       double temperature = 1);

  Model& model() const { return model_; }
  Group& group() const { return group_; }
  Group& replica() const { return replica_; }
  const Mesh& mesh() const { return mesh_; }
  int share() const { return mesh_.share_of(group_.rank()); }  // of a step's rows
  bool interrupted() const { return interrupted_(); }

 private:
  struct Slot {
    std::optional<ActiveMicroBatch> active;
    Group::Wait sending;

    void finish_sending();
  };

  void begin(const MicroBatch& micro_batch, int64_t slot, ForwardMode mode);
  void forward(const MicroBatch& micro_batch, int64_t slot, const LossFunction& loss);
  Group::Wait receive_gradient(int64_t slot);
  void backward(int64_t slot);
  void count_experts(const Work& work, ForwardMode mode);
  void run_sharded(const Work& work, ForwardMode mode, const LossFunction& loss);

  Model& model_;
  Group& group_;
  Group& replica_;
  Mesh mesh_;
  int64_t least_micro_batches_;
  std::vector<Slot> slots_;
  std::function<bool()> interrupted_;
};

}  // namespace finetune
