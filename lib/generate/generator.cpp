#include "generate/generator.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "kernels/random.h"

namespace finetune {
namespace {

constexpr int64_t kShortestSharedPrefix = 8;
constexpr double kCachedAttentionCost = 8;  // relative to a prefill's, which uses the tensor cores. An estimate

KvCache make_cache(const BorrowedModel& borrowed, CacheSize size, int64_t shares) {
  const ModelSetup& own = borrowed.model.setup();
  if (borrowed.plan.cache.slots > 0) return {own, borrowed.plan.cache, borrowed.model.cache_bytes()};
  size.places = size.slots * size.capacity;
  for (const auto& [setup, budget, limit] : borrowed.plan.stages) {
    const int64_t spare = ((limit - budget.peak()) / shares) - generator_bytes(setup, size);
    size.places = std::min(size.places, spare / bytes_per_place(setup));
    if (size.places >= size.capacity) continue;
    throw MachineError(
        "the KV cache for one row of {} tokens takes {}, and {} is left beside the model. Lower "
        "generation.max_new_tokens, raise trainer.memory_limit, or use more GPUs with --nproc.",
        size.capacity, format_bytes(size.capacity * bytes_per_place(setup)), format_bytes(std::max<int64_t>(spare, 0)));
  }
  return {own, size,
          at::empty({size.places * bytes_per_place(own)}, at::device(borrowed.place.device).dtype(at::kByte))};
}

}  // namespace

int64_t Generator::refill_length(const Architecture& model, int64_t capacity) {
  for (const Rope& rope : model.ropes) {
    if (rope.dynamic_factor == 0 && rope.usual_length < capacity) return rope.usual_length + 1;
  }
  return 0;
}

Generator::Generator(const BorrowedModel& borrowed, TokenIds stop_ids, const CacheSize& wanted, int64_t shares)
    : borrowed_(borrowed),
      stop_ids_(std::move(stop_ids)),
      cache_(make_cache(borrowed, wanted, shares)),
      stepper_(borrowed, cache_),
      refill_length_(refill_length(borrowed.model.setup().architecture, cache_.size().capacity)),
      slots_(cache_.size().slots) {
  for (const Rope& rope : borrowed.model.setup().architecture.ropes)
    longest_sharer_ = std::min(longest_sharer_, rope.usual_length);
}

// The sequence that starts with the most of the prompt, but for its last token, whose logits are needed. The rest of
// the prompt then attends through the cache, which must cost less than the prefix saves.
Generator::Donor Generator::find_donor(const TokenIds& prompt, int64_t max_length) const {
  Donor best;
  for (int64_t slot = 0; slot < std::ssize(slots_); ++slot) {
    const std::optional<Sequence>& other = slots_[slot];
    if (!other || std::max(max_length, other->max_length) > longest_sharer_) continue;
    const int64_t common =
        std::min(std::ranges::mismatch(prompt, other->request.prompt).in1 - prompt.begin(), std::ssize(prompt) - 1);
    const Donor donor{slot, common, other->cached >= common};
    if (std::pair{donor.tokens, donor.ready} > std::pair{best.tokens, best.ready}) best = donor;
  }
  const auto shared = static_cast<double>(best.tokens);
  const double rest = static_cast<double>(prompt.size()) - shared;
  const double cost = kCachedAttentionCost * row_cost(borrowed_.model.setup()).per_key * rest * (shared + (rest / 2));
  return best.tokens >= kShortestSharedPrefix && cost < shared ? best : Donor();
}

// In order of arrival. A request whose donor is yet to be prefilled keeps a slot free, and takes it a step later.
void Generator::admit() {
  auto next = waiting_.begin();
  for (int64_t slot = 0; slot < std::ssize(slots_) && next != waiting_.end(); ++slot) {
    if (slots_[slot]) continue;
    const int64_t max_length = std::min(std::ssize(next->prompt) + next->max_new_tokens, cache_.size().capacity);
    const Donor donor = find_donor(next->prompt, max_length);
    if (max_length - donor.tokens > cache_.unreserved()) return;
    if (!donor.ready) {
      ++next;
      continue;
    }
    cache_.open(slot, max_length, donor.slot, donor.tokens);
    slots_[slot] = {std::move(*next), max_length, donor.tokens};
    next = waiting_.erase(next);
  }
}

// As many as fit a pass: of those with nothing cached, or else of the others, the most tokens first.
std::vector<Stepper::Row> Generator::next_rows() const {
  std::vector<Stepper::Row> rows;
  for (int64_t slot = 0; slot < std::ssize(slots_); ++slot) {
    if (!slots_[slot]) continue;
    const auto& [request, max_length, cached] = slots_[slot].value();
    rows.push_back(
        {slot, request.prompt, cached, request.sampling, kernels::hash_combine(request.seed, request.prompt.size())});
  }
  const auto tokens = [](const Stepper::Row& row) { return std::ssize(row.ids) - row.cached; };
  const bool prefills = std::ranges::count(rows, 0, &Stepper::Row::cached) > 0;
  std::ranges::stable_sort(rows, std::greater(), tokens);
  std::vector<Stepper::Row> chosen;
  int64_t room = borrowed_.plan.pass_tokens();
  for (const Stepper::Row& row : rows) {
    if ((row.cached == 0) != prefills || tokens(row) > room) continue;
    chosen.push_back(row);
    room -= tokens(row);
  }
  return chosen;
}

std::vector<Generator::Progress> Generator::step() {
  admit();
  const std::vector<Stepper::Row> rows = next_rows();
  ensure(!rows.empty(), "a generator that is not idle has a request that fits a pass");
  std::vector<Choice> choices = stepper_.step(rows);
  std::vector<Progress> progress;
  std::vector<int64_t> ended;
  for (size_t i = 0; i < rows.size(); ++i) {
    const int64_t slot = rows[i].slot;
    auto& [request, max_length, cached] = slots_[slot].value();
    TokenIds& ids = request.prompt;
    computed_tokens_ += std::ssize(ids) - cached;
    cached = std::ssize(ids);
    const int32_t token = ids.emplace_back(choices[i].chosen.token);
    if (std::ssize(ids) == refill_length_) cached = 0;
    Status status = std::ssize(ids) >= max_length ? Status::OutOfRoom : Status::Running;
    if (std::ranges::count(stop_ids_, token) > 0) status = Status::Stopped;
    if (token < 0) status = Status::NotFinite;
    progress.push_back({request.id, std::move(choices[i]), status});
    if (status != Status::Running) ended.push_back(slot);
  }
  if (!ended.empty()) admit();  // while those that wait can still take their prefixes
  for (const int64_t slot : ended) release(slot);
  return progress;
}

void Generator::release(int64_t slot) {
  cache_.close(slot);
  slots_[slot].reset();
}

void Generator::cancel(int64_t id) {
  const auto running =
      std::ranges::find_if(slots_, [&](const std::optional<Sequence>& slot) { return slot && slot->request.id == id; });
  if (running != slots_.end()) return release(running - slots_.begin());
  waiting_.remove_if([&](const Request& request) { return request.id == id; });
}

}  // namespace finetune
