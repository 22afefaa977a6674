#include "generate/generator.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "kernels/random.h"

namespace finetune {

int64_t Generator::refill_length(const Architecture& model, int64_t capacity) {
  for (const Rope& rope : model.ropes) {
    if (rope.dynamic_factor == 0 && rope.usual_length < capacity) return rope.usual_length + 1;
  }
  return 0;
}

Generator::Generator(const BorrowedModel& borrowed, const Limits& limits, TokenIds stop_ids)
    : borrowed_(borrowed),
      capacity_(limits.capacity),
      refill_length_(refill_length(borrowed.model.setup().architecture, capacity_)),
      stop_ids_(std::move(stop_ids)),
      slots_(count_slots(limits.batch_size)),
      stepper_(borrowed, std::ssize(slots_), capacity_) {}

// The cache gets what the plan leaves.
int64_t Generator::count_slots(int64_t wanted) const {
  for (const auto& [setup, budget, limit] : borrowed_.plan.stages) {
    const int64_t slot_bytes = Stepper::bytes_per_slot(setup, capacity_);
    const int64_t spare = limit - budget.peak() - Stepper::sampling_bytes(setup, wanted);
    if (spare < slot_bytes) {
      throw MachineError(
          "the KV cache for one row of {} tokens takes {}, and {} is left beside the model. Lower "
          "generation.max_new_tokens, raise trainer.memory_limit, or use more GPUs with --nproc.",
          capacity_, format_bytes(slot_bytes), format_bytes(std::max<int64_t>(spare, 0)));
    }
    wanted = std::min(wanted, spare / slot_bytes);
  }
  return wanted;
}

void Generator::admit() {
  for (std::optional<Sequence>& slot : slots_) {
    if (slot || waiting_.empty()) continue;
    auto& [id, prompt, max_new_tokens] = waiting_.front();
    const int64_t length = std::ssize(prompt);
    slot = {id, std::move(prompt), length, std::min(length + max_new_tokens, capacity_)};
    waiting_.pop_front();
  }
}

std::vector<Generator::Progress> Generator::step() {
  admit();
  const std::vector<int64_t> slots = next_slots();
  if (slots.empty()) return {};
  const TokenIds chosen = choose_next_tokens(slots);
  std::vector<Progress> progress;
  for (size_t i = 0; i < slots.size(); ++i) {
    auto& [id, ids, prompt_length, max_length, cached] = slots_[slots[i]].value();
    const bool stops = std::ranges::count(stop_ids_, chosen[i]) > 0;
    if (!stops) ids.push_back(chosen[i]);
    cached = std::ssize(ids) != refill_length_;
    const Status status = stops ? Status::Stopped : std::ssize(ids) >= max_length ? Status::OutOfRoom : Status::Running;
    progress.push_back({id, {ids.begin() + prompt_length, ids.end()}, status});
    if (status != Status::Running) slots_[slots[i]].reset();
  }
  return progress;
}

void Generator::cancel(int64_t id) {
  const auto running =
      std::ranges::find_if(slots_, [&](const std::optional<Sequence>& slot) { return slot && slot->id == id; });
  if (running != slots_.end()) return running->reset();
  std::erase_if(waiting_, [&](const Request& request) { return request.id == id; });
}

// As many rows as fit a pass, of those that are not yet cached; or, if all are, all of them.
std::vector<int64_t> Generator::next_slots() const {
  std::vector<int64_t> fresh;
  std::vector<int64_t> cached;
  int64_t room = borrowed_.plan.pass_tokens();
  for (int64_t slot = 0; slot < std::ssize(slots_); ++slot) {
    const std::optional<Sequence>& sequence = slots_[slot];
    if (sequence && sequence->cached) {
      cached.push_back(slot);
    } else if (sequence && std::ssize(sequence->ids) <= room) {
      fresh.push_back(slot);
      room -= std::ssize(sequence->ids);
    }
  }
  return fresh.empty() ? cached : fresh;
}

TokenIds Generator::choose_next_tokens(std::span<const int64_t> slots) {
  std::vector<Stepper::Row> rows;
  for (const int64_t slot : slots) {
    const Sequence& sequence = slots_[slot].value();
    const uint64_t bits =
        kernels::hash_combine(kernels::hash_combine(borrowed_.config.random_seed, sequence.id), sequence.ids.size());
    rows.push_back({slot, sequence.ids, kernels::unit_uniform(bits)});
  }
  return slots_[slots.front()].value().cached ? stepper_.decode(rows) : stepper_.prefill(rows);
}

}  // namespace finetune
