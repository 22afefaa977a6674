#include "infer/generator.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "infer/sampling.h"
#include "kernels/random.h"

namespace finetune {
namespace {

constexpr int64_t kRowsSampledAtOnce = 32;
constexpr int64_t kSamplingBytesPerLogit = 48;

// Ludwig's default, but for a cap that keeps a long context from taking all the memory.
int64_t resolve_max_new_tokens(const Config& config, int64_t context) {
  if (config.generation.max_new_tokens) return *config.generation.max_new_tokens;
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
    : max_new_tokens_(resolve_max_new_tokens(run.config(), prompter.context())),
      capacity_(
          std::max(std::min(request.longest_prompt + max_new_tokens_, prompter.context()), request.longest_prompt + 1)),
      refill_length_(find_refill_length(run, capacity_)),
      stop_ids_(prompter.stop_ids()),
      loaded_(run, variant, place, std::max({request.longest_prompt, refill_length_, request.batch_size}), bases),
      slots_(count_slots(request.batch_size)) {
  const ModelSetup& setup = loaded_.model().setup();
  cache_ = at::empty({setup.layers.size(), std::ssize(slots_) * capacity_, 2 * setup.attention.kv_width()},
                     at::device(place.device).dtype(setup.dtype));
  std::vector<std::pair<int, int>> neighbours;
  for (int rank = 1; rank < place.world.size; ++rank) neighbours.emplace_back(rank - 1, rank);
  if (!neighbours.empty()) place.group->connect(neighbours);
}

// The cache gets what the plan leaves.
int64_t Generator::count_slots(int64_t wanted) {
  for (const auto& [setup, budget, limit] : loaded_.plan().stages) {
    const int64_t slot_bytes = capacity_ * setup.layers.size() * 2 * setup.attention.kv_width() *
                               static_cast<int64_t>(c10::elementSize(setup.dtype));
    const int64_t sampling =
        std::min(wanted, kRowsSampledAtOnce) * setup.architecture.vocabulary * kSamplingBytesPerLogit;
    const int64_t spare = limit - budget.peak() - (setup.has_head() ? sampling : 0);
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

void Generator::run(std::span<const TokenIds> prompts, int64_t first_row, const Listener& listen) {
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
      cut_short += full ? 1 : 0;
      listen(row, std::span(ids).subspan(prompt_length), stops || full);
      if (stops || full) slots_[slots[i]].reset();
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

// Only each row's last token is a label, so that the last layer and the head do no more.
TokenIds Generator::step(std::span<const int64_t> slots) {
  const bool decoding = slots_[slots.front()].value().cached;
  Pass pass;
  std::vector<int64_t> places;
  for (const int64_t slot : slots) {
    const TokenIds& ids = slots_[slot].value().ids;
    pass.lengths.push_back(decoding ? 1 : std::ssize(ids));
    for (int64_t position = std::ssize(ids) - pass.lengths.back(); position < std::ssize(ids); ++position) {
      pass.input_ids.push_back(ids[position]);
      pass.positions.push_back(position);
      places.push_back((slot * capacity_) + position);
    }
    pass.label_tokens.push_back(pass.tokens() - 1);
  }
  pass.dropout_keys.resize(pass.tokens());
  pass.labels.resize(slots.size());

  Model& model = loaded_.model();
  Group& group = *loaded_.place().group;
  Flight flight = model.begin(pass, 0, std::nullopt);
  flight.input.cache = {cache_, ops::upload(places, cache_.device()), decoding};
  if (!model.setup().embeds()) group.receive(flight.buffer, group.rank() - 1)();
  model.forward(flight);
  if (!model.setup().has_head()) group.send(flight.buffer, group.rank() + 1)();

  TokenIds chosen = model.setup().has_head() ? choose(flight.hidden, slots) : TokenIds(slots.size());
  const std::string of_last_stage = group.exchange(std::string(bytes_of(std::span<const int32_t>(chosen)))).back();
  std::memcpy(chosen.data(), of_last_stage.data(), of_last_stage.size());
  return chosen;
}

TokenIds Generator::choose(const Tensor& hidden, std::span<const int64_t> slots) {
  Model& model = loaded_.model();
  const Architecture& architecture = model.setup().architecture;
  const Config& config = loaded_.config();
  TokenIds chosen;
  ops::for_chunks(std::ssize(slots), std::min(kRowsSampledAtOnce, model.setup().chunk_tokens), [&](ops::RowRange rows) {
    std::vector<Draw> draws;
    for (const int64_t slot : slots.subspan(rows.first, rows.count)) {
      const Sequence& sequence = slots_[slot].value();
      const uint64_t bits = kernels::fold(kernels::fold(config.random_seed, sequence.row), sequence.ids.size());
      draws.push_back({sequence.ids, kernels::unit_uniform(bits)});
    }
    const ops::Arena::Scope scope(model.scratch());
    const Tensor logits =
        model.head().logits(rows(hidden)).narrow(1, 0, architecture.vocabulary).to(at::kFloat).contiguous();
    if (const double cap = architecture.logit_cap; cap > 0) logits.div_(cap).tanh_().mul_(cap);
    std::ranges::copy(choose_tokens(logits, draws, config.generation), std::back_inserter(chosen));
  });
  return chosen;
}

}  // namespace finetune
