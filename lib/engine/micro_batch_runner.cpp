#include "engine/micro_batch_runner.h"

#include <algorithm>

namespace finetune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LabelValues, log_probabilities, scalars)

namespace {

// What one rank tells the others after scoring its share of the rows.
struct RankValues {
  bool interrupted = false;
  ValuesByExample values;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(RankValues, interrupted, values)
};

struct NoLoss final : LossFunction {
  void score(const LossInput& /*output*/) const override {}
};

}  // namespace

MicroBatchRunner::MicroBatchRunner(Model& model, const Placement& place, const Plan& plan,
                                   std::function<bool()> interrupted)
    : model_(model),
      group_(*place.group),
      replica_(place.replica()),
      mesh_(plan.mesh),
      least_micro_batches_(mesh_.stages > 1 ? std::max<int64_t>(plan.micro_batches, mesh_.stages) : 1),
      slots_(plan.stage_of(group_.rank()).budget.in_flight),
      interrupted_(std::move(interrupted)) {
  model.skip_work_while(interrupted_);
}

Work MicroBatchRunner::prepare(const Packer& packer, std::span<const int64_t> rows) const {
  const int64_t budget = model_.setup().micro_batch_tokens;
  const std::vector<RowList> shares = packer.deal(rows, mesh_.data_ranks());
  Work work{.rows = std::vector<int64_t>(group_.size())};
  for (const int64_t example : packer.examples().members(rows)) {
    work.tokens += std::ssize(packer.examples()[example].input_ids);
    work.labels += count_labels(packer.examples()[example]);
  }
  for (int first = 0; first < std::ssize(shares); first += mesh_.shards) {  // each replica's shares
    int64_t least = least_micro_batches_;
    // Shards wait for one another at every layer, so they cut alike.
    for (int index = first; mesh_.shards > 1 && index < first + mesh_.shards; ++index)
      least = std::max(least, std::ssize(packer.cut(shares[index], budget)));
    for (int index = first; index < first + mesh_.shards; ++index) {
      const std::vector<RowList> cuts = packer.cut(shares[index], budget, least);
      work.rows[mesh_.first_rank_of(index)] = std::ssize(shares[index]);
      if (index / mesh_.shards == share() / mesh_.shards) work.rounds = std::max(work.rounds, std::ssize(cuts));
      for (const RowList& cut : cuts) {
        work.computed_tokens += packer.tokens(cut);
        if (index == share()) work.micro_batches.push_back(packer.pack(cut));
      }
    }
  }
  return work;
}

// Each stage runs ahead by as many micro-batches as there are stages after it, then alternates forward and backward.
//
// Two neighbours must start their transfers in one order. While a stage runs micro-batch i forward, the next runs
// an earlier micro-batch backward, and then both have something to send. The gradient goes first: its receive is posted
// before the forward pass, so it arrives during that, and the activations follow.
void MicroBatchRunner::run(const Work& work, ForwardMode mode, const LossFunction& loss) {
  if (mode.training && model_.setup().balances_experts()) count_experts(work, mode);
  model_.refresh_embeddings();
  if (mesh_.shards > 1) return run_sharded(work, mode, loss);
  const int64_t micro_batches = std::ssize(work.micro_batches);
  const int64_t slots = std::ssize(slots_);
  for (int64_t step = 0; step < micro_batches + slots - 1; ++step) {
    if (mesh_.stages == 1 && interrupted_()) break;
    const int64_t oldest = (step + 1) % slots;
    const bool goes_back = mode.training && step >= slots - 1;
    if (step < micro_batches) begin(work.micro_batches[step], step % slots, mode);
    const Group::Wait wait_for_gradient = goes_back ? receive_gradient(oldest) : Group::Wait();
    if (step < micro_batches) forward(work.micro_batches[step], step % slots, loss);
    if (wait_for_gradient) wait_for_gradient();
    if (goes_back) backward(oldest);
  }
  for (Slot& slot : slots_) slot.finish_sending();
}

std::optional<ValuesByExample> MicroBatchRunner::score(const Packer& packer, std::span<const int64_t> rows,
                                                       ForwardMode mode, double temperature) {
  if (rows.empty()) return ValuesByExample();
  RankValues own;
  const auto record = [&](const ValuesByExample& values) {
    for (const auto& [example, labels] : values) own.values[example] = labels;
    return ValuesByExample();
  };
  run(prepare(packer, rows), mode, HostLoss(record, temperature));
  own.interrupted = interrupted_();

  ValuesByExample all;
  for (RankValues& scores : group_.gather(own)) {
    if (scores.interrupted) return std::nullopt;
    all.merge(scores.values);
  }
  return all;
}

// See ExpertBalance.
void MicroBatchRunner::count_experts(const Work& work, ForwardMode mode) {
  run(work, mode.forward_only(), NoLoss());
  group_.all_reduce(model_.balance().sums());
  model_.balance().set_slopes();
}

void MicroBatchRunner::run_sharded(const Work& work, ForwardMode mode, const LossFunction& loss) {
  for (int64_t round = 0; round < work.rounds; ++round) {
    if (replica_.any(interrupted_())) return;
    if (round < std::ssize(work.micro_batches)) {
      begin(work.micro_batches[round], 0, mode);
      forward(work.micro_batches[round], 0, loss);
      if (mode.training) backward(0);
    } else {
      model_.idle(ops::Direction::Forward);
      if (mode.training) model_.idle(ops::Direction::Backward);
    }
  }
}

void MicroBatchRunner::begin(const MicroBatch& micro_batch, int64_t slot, ForwardMode mode) {
  Slot& own = slots_[slot];
  own.finish_sending();
  const ActiveMicroBatch& active = own.active.emplace(model_.begin(micro_batch, static_cast<int>(slot), mode));
  if (!model_.setup().embeds()) replica_.receive(active.buffer, replica_.rank() - 1)();
}

void MicroBatchRunner::forward(const MicroBatch& micro_batch, int64_t slot, const LossFunction& loss) {
  Slot& own = slots_[slot];
  ActiveMicroBatch& active = *own.active;
  model_.forward(active);
  if (model_.setup().has_head()) {
    model_.score(active, micro_batch, loss);
  } else {
    own.sending = replica_.send(active.buffer, replica_.rank() + 1);
  }
}

// Into the buffer that the micro-batch's activations were sent from. The last stage has its gradient from the loss.
Group::Wait MicroBatchRunner::receive_gradient(int64_t slot) {
  if (model_.setup().has_head()) return {};
  slots_[slot].finish_sending();
  return replica_.receive(slots_[slot].active->buffer, replica_.rank() + 1);
}

void MicroBatchRunner::backward(int64_t slot) {
  Slot& own = slots_[slot];
  model_.backward(*own.active);
  if (!model_.setup().embeds()) own.sending = replica_.send(own.active->buffer, replica_.rank() - 1);
}

void MicroBatchRunner::Slot::finish_sending() {
  if (sending) std::exchange(sending, {})();
}

}  // namespace finetune
