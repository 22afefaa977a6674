#include "generate/generator.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "kernels/random.h"

namespace finetune {
namespace {

// Ludwig's default, but for a cap that keeps a long context from taking all the memory.
int64_t resolve_max_new_tokens(const Config& config, int64_t context, std::optional<int64_t> longest_answer) {
  const std::optional<int64_t> given = config.generation.max_new_tokens;
  if (given || longest_answer) return std::min(given.value_or(INT64_MAX), longest_answer.value_or(INT64_MAX));
  auto cap = config.output_feature ? config.output_feature->max_sequence_length : std::nullopt;
  if (!cap) cap = config.preprocessing.global_max_sequence_length;
  return cap ? std::max<int64_t>(*cap, 32) : std::min<int64_t>(context / 2, 4096);
}

// Past one length, longrope turns all of a row's keys otherwise, so they are computed again. 0 if no row gets there.
int64_t find_refill_length(const TrainedRun& run, int64_t capacity) {
  for (const Rope& rope : read_architecture(run.base(Variant::Tuned), run.config().model_parameters).ropes) {
    if (rope.dynamic_factor == 0 && rope.usual_length < capacity) return rope.usual_length + 1;
  }
  return 0;
}

}  // namespace

Generator::Generator(const TrainedRun& run, Variant variant, const Placement& place, const Prompter& prompter,
                     const GenerationRequest& request, BaseCache& bases)
    : max_new_tokens_(resolve_max_new_tokens(run.config(), prompter.context(), request.longest_answer)),
      capacity_(
          std::max(std::min(request.longest_prompt + max_new_tokens_, prompter.context()), request.longest_prompt + 1)),
      refill_length_(find_refill_length(run, capacity_)),
      stop_ids_(prompter.stop_ids()),
      loaded_(run, variant, place, std::max({request.longest_prompt, refill_length_, request.batch_size}), bases),
      slots_(count_slots(request.batch_size)),
      stepper_(loaded_, std::ssize(slots_), capacity_) {}

// The cache gets what the plan leaves.
int64_t Generator::count_slots(int64_t wanted) {
  for (const auto& [setup, budget, limit] : loaded_.plan().stages) {
    const int64_t slot_bytes = Stepper::bytes_per_slot(setup, capacity_);
    const int64_t spare = limit - budget.peak() - Stepper::sampling_bytes(setup, wanted);
    if (spare < slot_bytes) {
      throw MachineError(
          "the keys of one row of {} tokens take {}, and {} is left beside the model. Lower "
          "generation.max_new_tokens, raise trainer.memory_limit, or use more GPUs with --nproc.",
          capacity_, format_bytes(slot_bytes), format_bytes(std::max<int64_t>(spare, 0)));
    }
    wanted = std::min(wanted, spare / slot_bytes);
  }
  return wanted;
}

void Generator::run(std::span<const TokenIds> prompts, int64_t first_row, const Listener& listen,
                    std::span<const int64_t> bounds) {
  int64_t started = 0;
  int64_t cut_short = 0;
  while (true) {
    for (std::optional<Sequence>& slot : slots_) {
      if (slot || started == std::ssize(prompts)) continue;
      slot = {first_row + started, prompts[started], std::ssize(prompts[started])};
      ++started;
    }
    const std::vector<int64_t> slots = next_slots();
    if (slots.empty()) break;
    const TokenIds chosen = step(slots);
    for (size_t i = 0; i < slots.size(); ++i) {
      auto& [row, ids, prompt_length, cached] = slots_[slots[i]].value();
      const bool stops = std::ranges::count(stop_ids_, chosen[i]) > 0;
      if (!stops) ids.push_back(chosen[i]);
      const bool full = std::ssize(ids) >= std::min(prompt_length + max_new_tokens_, capacity_);
      cached = std::ssize(ids) != refill_length_;
      const bool ends = stops || (!bounds.empty() && std::ssize(ids) - prompt_length >= bounds[row - first_row]);
      cut_short += full && !ends ? 1 : 0;
      listen(row, std::span(ids).subspan(prompt_length), ends || full);
      if (ends || full) slots_[slots[i]].reset();
    }
  }
  if (cut_short == 0) return;
  log::note("{} of {} answers did not end within generation.max_new_tokens ({}) or the context.", cut_short,
            prompts.size(), max_new_tokens_);
}

// As many rows as fit a pass, of those that are not yet cached; or, if all are, all of them.
std::vector<int64_t> Generator::next_slots() const {
  std::vector<int64_t> fresh;
  std::vector<int64_t> cached;
  int64_t room = loaded_.plan().pass_tokens();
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

TokenIds Generator::step(std::span<const int64_t> slots) {
  std::vector<Stepper::Row> rows;
  for (const int64_t slot : slots) {
    const Sequence& sequence = slots_[slot].value();
    const uint64_t bits =
        kernels::hash_combine(kernels::hash_combine(loaded_.config().random_seed, sequence.row), sequence.ids.size());
    rows.push_back({slot, sequence.ids, kernels::unit_uniform(bits)});
  }
  return slots_[slots.front()].value().cached ? stepper_.decode(rows) : stepper_.prefill(rows);
}

}  // namespace finetune
