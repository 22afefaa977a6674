#include "engine/pass_runner.h"

#include <algorithm>
#include <cstring>

namespace finetune {

PassRunner::PassRunner(Model& model, Group& group, const Plan& plan, std::function<bool()> interrupted)
    : model_(model),
      group_(group),
      stages_(static_cast<int>(plan.stages.size())),
      least_passes_(stages_ > 1 ? std::max<int64_t>(plan.passes, stages_) : 1),
      slots_(plan.stage_of(group.rank()).budget.slots),
      interrupted_(std::move(interrupted)) {
  model.skip_work_while(interrupted_);
}

Work PassRunner::prepare(const Packer& packer, std::span<const int64_t> rows) const {
  const int64_t budget = model_.setup().pass_tokens;
  const std::vector<RowList> shares = packer.deal(rows, group_.size() / stages_);
  Work work{.rows = std::vector<int64_t>(group_.size())};
  for (const int64_t example : packer.examples().members(rows)) {
    work.tokens += std::ssize(packer.examples()[example].input_ids);
    work.labels += count_labels(packer.examples()[example]);
  }
  int64_t least = least_passes_;
  if (model_.setup().shards > 1) {  // these ranks wait for one another at every layer, so they cut alike
    for (const RowList& share : shares) least = std::max(least, std::ssize(packer.cut(share, budget)));
  }
  for (int replica = 0; replica < std::ssize(shares); ++replica) {
    const std::vector<RowList> cuts = packer.cut(shares[replica], budget, least);
    work.rows[replica] = std::ssize(shares[replica]);
    work.rounds = std::max(work.rounds, std::ssize(cuts));
    for (const RowList& cut : cuts) {
      work.computed_tokens += packer.tokens(cut);
      if (stages_ > 1 || replica == group_.rank()) work.passes.push_back(packer.pack(cut));
    }
  }
  return work;
}

// Each stage runs ahead by as many passes as there are stages after it, then alternates forward and backward.
//
// Two neighbours must start their transfers in one order. While a stage runs pass i forward, the next runs an earlier
// pass j backward, and then both have something to send. The gradient goes first: its receive is posted before the
// forward pass, so it arrives during that, and the activations follow.
void PassRunner::run(const Work& work, PassMode mode, const PassLoss& loss) {
  model_.refresh_embeddings();
  if (model_.setup().shards > 1) return run_sharded(work, mode, loss);
  const int64_t passes = std::ssize(work.passes);
  const int64_t slots = std::ssize(slots_);
  for (int64_t step = 0; step < passes + slots - 1; ++step) {
    if (stages_ == 1 && interrupted_()) break;
    const int64_t oldest = (step + 1) % slots;
    const bool goes_back = mode.training && step >= slots - 1;
    if (step < passes) begin(work.passes[step], step % slots, mode);
    const Group::Wait wait_for_gradient = goes_back ? receive_gradient(oldest) : Group::Wait();
    if (step < passes) forward(work.passes[step], step % slots, loss);
    if (wait_for_gradient) wait_for_gradient();
    if (goes_back) backward(oldest);
  }
  for (Slot& slot : slots_) slot.finish_sending();
}

// A rank's message is its examples, each an index and then its values; or one byte, if it was interrupted.
std::optional<ValuesByExample> PassRunner::score(const Packer& packer, std::span<const int64_t> rows, PassMode mode,
                                                 double temperature) {
  if (rows.empty()) return ValuesByExample();
  std::string own;
  const auto record = [&](const ValuesByExample& values) {
    for (const auto& [example, labels] : values) {
      own.append(bytes_of<int64_t>({&example, 1}))
          .append(bytes_of<float>(labels.log_probabilities))
          .append(bytes_of<float>(labels.scalars));
    }
    return ValuesByExample();
  };
  run(prepare(packer, rows), mode, HostLoss(record, temperature));

  ValuesByExample all;
  for (const std::string& message : group_.all_gather_text(interrupted_() ? "!" : own)) {
    if (message == "!") return std::nullopt;
    for (const char* next = message.data(); next < message.data() + message.size();) {
      int64_t example = 0;
      std::memcpy(&example, std::exchange(next, next + sizeof(example)), sizeof(example));
      for (std::vector<float>* values : {&all[example].log_probabilities, &all[example].scalars}) {
        values->resize(packer.count_values(example));
        const size_t bytes = values->size() * sizeof(float);
        std::memcpy(values->data(), std::exchange(next, next + bytes), bytes);
      }
    }
  }
  return all;
}

void PassRunner::run_sharded(const Work& work, PassMode mode, const PassLoss& loss) {
  for (int64_t round = 0; round < work.rounds; ++round) {
    if (std::ranges::count(group_.all_gather_text(interrupted_() ? "stop" : ""), "stop") > 0) return;
    if (round < std::ssize(work.passes)) {
      begin(work.passes[round], 0, mode);
      forward(work.passes[round], 0, loss);
      if (mode.training) backward(0);
    } else {
      model_.idle(ops::Direction::Forward);
      if (mode.training) model_.idle(ops::Direction::Backward);
    }
  }
}

void PassRunner::begin(const Pass& pass, int64_t slot, PassMode mode) {
  Slot& own = slots_[slot];
  own.finish_sending();
  const ActivePass& active = own.active.emplace(model_.begin(pass, static_cast<int>(slot), mode));
  if (!model_.setup().embeds()) group_.receive(active.buffer, group_.rank() - 1)();
}

void PassRunner::forward(const Pass& pass, int64_t slot, const PassLoss& loss) {
  Slot& own = slots_[slot];
  ActivePass& active = *own.active;
  model_.forward(active);
  if (model_.setup().has_head()) {
    model_.score(active, pass, loss);
  } else {
    own.sending = group_.send(active.buffer, group_.rank() + 1);
  }
}

// Into the buffer that the pass's activations were sent from. The last stage has its gradient from the loss.
Group::Wait PassRunner::receive_gradient(int64_t slot) {
  if (model_.setup().has_head()) return {};
  slots_[slot].finish_sending();
  return group_.receive(slots_[slot].active->buffer, group_.rank() + 1);
}

void PassRunner::backward(int64_t slot) {
  Slot& own = slots_[slot];
  model_.backward(*own.active);
  if (!model_.setup().embeds()) own.sending = group_.send(own.active->buffer, group_.rank() - 1);
}

void PassRunner::Slot::finish_sending() {
  if (sending) std::exchange(sending, {})();
}

}  // namespace finetune
