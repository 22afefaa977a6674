#include "generate/generator.h"

#include <ATen/ops/empty.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <numeric>

#include "base/strings.h"
#include "kernels/random.h"

namespace finetune {
namespace {

constexpr int64_t kShortestSharedPrefix = 8;
constexpr double kCachedAttentionCost = 8;  // an estimate, relative to a prefill's attention on the tensor cores

// How much more this process may allocate under `ulimit -d` and `ulimit -v`.
int64_t bytes_within_process_limits() {
  constexpr size_t kAllMappings = 0;  // fields of /proc/self/statm
  constexpr size_t kDataAndStack = 5;
  std::array<int64_t, kDataAndStack + 1> pages{};
  std::ifstream usage("/proc/self/statm");
  for (int64_t& count : pages) usage >> count;
  int64_t bytes = INT64_MAX;
  for (const auto& [resource, field] : {std::pair{RLIMIT_AS, kAllMappings}, {RLIMIT_DATA, kDataAndStack}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) == 0 && limit.rlim_cur < INT64_MAX)
      bytes = std::min(bytes, static_cast<int64_t>(limit.rlim_cur) - (pages[field] * getpagesize()));
  }
  return std::max<int64_t>(bytes, 0);
}

KvCache make_cache(const BorrowedModel& borrowed, CacheSize size, int64_t shares) {
  const ModelSetup& own = borrowed.model.setup();
  if (borrowed.plan.cache.sequences > 0) return {own, borrowed.plan.cache, borrowed.model.cache_bytes()};
  size.tokens = size.sequences * size.capacity;
  // `ulimit` counts all of a cache in host memory, though most of its pages may never be touched.
  int64_t allowed = borrowed.place.device.is_cpu() ? bytes_within_process_limits() : INT64_MAX;
  if (borrowed.plan.stages.size() > 1) allowed = std::ranges::min(borrowed.place.replica().gather(allowed));
  for (const auto& [setup, budget, limit] : borrowed.plan.stages) {
    const bool by_ulimit = allowed / 4 * 3 < limit - budget.peak();  // the rest is for threads and requests
    const int64_t spare =
        ((by_ulimit ? allowed / 4 * 3 : limit - budget.peak()) / shares) - generator_bytes(setup, size);
    size = fit_cache(setup, size, spare);
    if (size.tokens >= size.capacity) continue;
    throw MachineError(
        "the KV cache for one row of {} tokens takes {}, and {} is left beside the model. Lower "
        "generation.max_new_tokens or `serve`'s --max_length, {}.",
        size.capacity, format_bytes(cache_bytes(setup, {1, size.capacity, size.capacity})),
        format_bytes(std::max<int64_t>(spare, 0)),
        by_ulimit ? "or raise `ulimit -d` and `ulimit -v`"
                  : "raise trainer.memory_limit, or use more GPUs with --nproc");
  }
  return {own, size, at::empty({cache_bytes(own, size)}, at::device(borrowed.place.device).dtype(at::kByte))};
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
      slots_(cache_.size().sequences) {
  for (const Rope& rope : borrowed.model.setup().architecture.ropes)
    longest_sharer_ = std::min(longest_sharer_, rope.usual_length);
}

// Finds the sequence that shares the longest prefix with the prompt. The prompt's last token is never shared, since its
// logits are needed. The rest of the prompt then attends through the cache, which must cost less than sharing saves.
Generator::Donor Generator::find_donor(const TokenIds& prompt, int64_t max_length) const {
  Donor best;
  // The cache has a sequence's recurrent state only as of its latest token, and so none for a prefix.
  if (borrowed_.model.setup().architecture.is_recurrent()) return best;
  for (int64_t slot = 0; slot < std::ssize(slots_); ++slot) {
    const std::optional<Sequence>& other = slots_[slot];
    if (!other || std::max(max_length, other->max_length) > longest_sharer_) continue;
    const int64_t common =
        std::min(std::ranges::mismatch(prompt, other->request.prompt).in1 - prompt.begin(), std::ssize(prompt) - 1);
    const Donor donor{slot, common, other->cached >= common};
    if (std::pair{donor.tokens, donor.ready} > std::pair{best.tokens, best.ready}) best = donor;
  }
  // A picture's tokens may have to see one another both ways, which they cannot through the cache.
  if (has_pictures(std::span(prompt).subspan(best.tokens))) return {};
  const auto shared = static_cast<double>(best.tokens);
  const double rest = static_cast<double>(prompt.size()) - shared;
  const double cost = kCachedAttentionCost * row_cost(borrowed_.model.setup()).per_key * rest * (shared + (rest / 2));
  return best.tokens >= kShortestSharedPrefix && cost < shared ? best : Donor();
}

void Generator::submit(Request request) {
  // A new client goes before the clients of the last micro-batch.
  clients_.try_emplace(request.client, Client{micro_batches_ - 1}).first->second.waiting.push_back(std::move(request));
}

int64_t Generator::waiting() const {
  int64_t count = 0;
  for (const auto& [id, client] : clients_) count += std::ssize(client.waiting);
  return count;
}

// Gives each free slot to the oldest request of the client with the fewest slots. A request whose donor is yet to be
// prefilled keeps a slot free, and takes the slot one call later.
void Generator::admit(Eviction eviction) {
  struct Queue {
    Client* client;
    std::list<Request>::iterator next;
    int64_t kept_free = 0;

    bool ended() const { return next == client->waiting.end(); }
    int64_t slots() const { return client->running + kept_free; }
  };
  std::vector<Queue> queues;
  for (auto& [id, client] : clients_) {
    if (!client.waiting.empty()) queues.push_back({&client, client.waiting.begin()});
  }
  for (int64_t free = std::ssize(slots_) - running(); !queues.empty();
       std::erase_if(queues, std::mem_fn(&Queue::ended))) {
    Queue& queue = *std::ranges::min_element(queues, {}, [](const Queue& one) {
      return std::pair{one.slots(), one.client->last_micro_batch};
    });
    const TokenIds& prompt = queue.next->prompt;
    const int64_t max_length = std::min(std::ssize(prompt) + queue.next->max_new_tokens, cache_.size().capacity);
    const Donor donor = free > 0 ? find_donor(prompt, max_length) : Donor();
    if (free == 0 || max_length - donor.tokens > cache_.unreserved()) {
      // With a lead of only one, two clients would take the slot from each other for ever.
      if (eviction == Eviction::Forbidden || !evict_from_client_with(queue.slots() + 2)) return;
      ++free;
      continue;
    }
    --free;
    if (!donor.ready) {
      ++queue.kept_free;
      ++queue.next;
      continue;
    }
    const int64_t slot = std::ranges::find_if(slots_, std::logical_not()) - slots_.begin();
    cache_.open(slot, max_length, donor.slot, donor.tokens);
    slots_[slot] = {std::move(*queue.next), max_length, donor.tokens};
    queue.next = queue.client->waiting.erase(queue.next);
    ++queue.client->running;
  }
}

// Sends the shortest sequence of the client with the most slots back to the queue. The answer does not change: the
// tokens so far are later prefilled with the prompt, and each draw's seed depends only on the token's position.
bool Generator::evict_from_client_with(int64_t least_running) {
  const int64_t longest = std::min(longest_sharer_, borrowed_.plan.micro_batch_tokens());
  const auto claim = [&](const std::optional<Sequence>& slot) -> std::pair<int64_t, int64_t> {
    if (!slot || std::ssize(slot->request.prompt) > longest) return {0, 0};
    return {clients_.at(slot->request.client).running, -std::ssize(slot->request.prompt)};
  };
  const auto slot = std::ranges::max_element(slots_, {}, claim);
  if (claim(*slot).first < least_running) return false;
  Request request = slot->value().request;
  request.max_new_tokens = slot->value().max_length - std::ssize(request.prompt);
  clients_.at(request.client).waiting.push_front(request);
  release(slot - slots_.begin());
  return true;
}

// The client that has waited longest fills the micro-batch, longest row first: with its rows to prefill if it has any,
// or else with its rows to decode. Another client joins if all its rows of the same kind fit.
std::vector<Stepper::Row> Generator::take_rows() {
  std::map<std::pair<int64_t, int64_t>, std::vector<Stepper::Row>> turns;  // by last_micro_batch and client
  for (int64_t slot = 0; slot < std::ssize(slots_); ++slot) {
    if (!slots_[slot]) continue;
    auto& [request, max_length, cached] = slots_[slot].value();
    if (request.grammar && !request.matcher && borrowed_.model.setup().has_head())
      request.matcher.emplace(request.grammar);
    turns[{clients_.at(request.client).last_micro_batch, request.client}].push_back(
        {slot, request.prompt, cached, request.sampling, kernels::hash_combine(request.seed, request.prompt.size()),
         request.matcher ? &*request.matcher : nullptr});
  }
  ensure(!turns.empty(), "a generator that is not idle has a request in a slot");
  const auto tokens = [](const Stepper::Row& row) { return std::ssize(row.ids) - row.cached; };
  const bool prefills = std::ranges::count(turns.begin()->second, 0, &Stepper::Row::cached) > 0;
  std::vector<Stepper::Row> chosen;
  int64_t room = borrowed_.plan.micro_batch_tokens();
  ++micro_batches_;
  for (auto& [turn, rows] : turns) {
    const bool leads = chosen.empty();
    const size_t left_out = std::erase_if(rows, [&](const Stepper::Row& row) { return (row.cached == 0) != prefills; });
    if (!leads && std::transform_reduce(rows.begin(), rows.end(), int64_t{0}, std::plus(), tokens) > room) continue;
    std::ranges::stable_sort(rows, std::greater(), tokens);
    for (const Stepper::Row& row : rows) {
      if (tokens(row) > room) continue;
      chosen.push_back(row);
      room -= tokens(row);
    }
    if (leads || left_out == 0) clients_.at(turn.second).last_micro_batch = micro_batches_;
  }
  return chosen;
}

std::vector<Generator::Progress> Generator::step() {
  admit(Eviction::Allowed);
  const std::vector<Stepper::Row> rows = take_rows();
  ensure(!rows.empty(), "a generator that is not idle has a request that fits a micro-batch");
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
    if (token < 0) status = token == TokenChance::kStuck ? Status::Stuck : Status::NotFinite;
    progress.push_back({request.id, std::move(choices[i]), status});
    if (status != Status::Running) ended.push_back(slot);
  }
  if (!ended.empty()) admit(Eviction::Forbidden);  // while waiting requests can still share the ended ones' prefixes
  for (const int64_t slot : ended) release(slot);
  return progress;
}

void Generator::release(int64_t slot) {
  const auto client = clients_.find(slots_[slot].value().request.client);
  if (--client->second.running == 0 && client->second.waiting.empty()) clients_.erase(client);
  cache_.close(slot);
  slots_[slot].reset();
}

void Generator::cancel(int64_t id) {
  const auto running =
      std::ranges::find_if(slots_, [&](const std::optional<Sequence>& slot) { return slot && slot->request.id == id; });
  if (running != slots_.end()) return release(running - slots_.begin());
  for (auto& [key, client] : clients_)
    client.waiting.remove_if([&](const Request& request) { return request.id == id; });
  std::erase_if(clients_, [](const auto& entry) { return entry.second.running == 0 && entry.second.waiting.empty(); });
}

void Generator::cancel_client(int64_t client) {
  for (int64_t slot = 0; slot < std::ssize(slots_); ++slot) {
    if (slots_[slot] && slots_[slot].value().request.client == client) release(slot);
  }
  clients_.erase(client);
}

}  // namespace finetune
