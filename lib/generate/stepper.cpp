#include "generate/stepper.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <numeric>

#include "ops/dispatch.h"
#include "ops/streams.h"
#include "ops/tensors.h"

namespace finetune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TokenChance, token, log_probability)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Choice, chosen, alternatives)

namespace {

// The size of the MicroBatchInput that decodes one token for each of `rows`.
int64_t count_image_bytes(const ModelSetup& setup, int64_t rows) {
  const std::vector<int64_t> zeros(rows);
  ops::Arena measure;
  const MicroBatchInput input({std::vector<int64_t>(rows, 1), {}, zeros, zeros, zeros, zeros, zeros}, setup, measure);
  return measure.peak();
}

}  // namespace

KvCache::KvCache(const ModelSetup& setup, const CacheSize& size, const Tensor& bytes)
    : size_(size),
      layers_(lay_out_cache(setup, size.sequences, size.tokens, bytes)),
      table_(at::zeros({size.sequences * size.capacity}, bytes.options().dtype(at::kLong))),
      slots_(size.sequences),
      users_(size.tokens),
      free_(size.tokens) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

void KvCache::open(int64_t slot, int64_t length, int64_t donor, int64_t shared) {
  ensure(length <= size_.capacity && length - shared <= unreserved(), "a sequence has room in the cache");
  slots_[slot].length = length;
  reserved_ += length - shared;
  if (shared == 0) return;
  slots_[slot].positions.assign(slots_[donor].positions.begin(), slots_[donor].positions.begin() + shared);
  for (const int64_t position : slots_[slot].positions) ++users_[position];
  table_.narrow(0, table_entry(slot, 0), shared).copy_(table_.narrow(0, table_entry(donor, 0), shared));
}

void KvCache::close(int64_t slot) {
  Slot own = std::exchange(slots_[slot], {});
  reserved_ -= own.length - std::ssize(own.positions);
  std::ranges::reverse(own.positions);  // so that the stack gives them out again in order
  for (const int64_t position : own.positions) {
    if (--users_[position] == 0) free_.push_back(position);
  }
}

int64_t KvCache::position_of(int64_t slot, int64_t token) {
  std::vector<int64_t>& positions = slots_[slot].positions;
  if (token == std::ssize(positions)) {
    ensure(token < slots_[slot].length, "a sequence stays within its length");
    users_[positions.emplace_back(free_.back())] = 1;
    free_.pop_back();
    --reserved_;
  }
  return positions.at(token);
}

Stepper::Mirrored::Mirrored(at::Device device, at::IntArrayRef shape, at::ScalarType dtype)
    : host(ops::host_bytes(device, c10::multiply_integers(shape) * static_cast<int64_t>(c10::elementSize(dtype)))
               .view(dtype)
               .view(shape)),
      on_device(device.is_cuda() ? at::empty(shape, at::device(device).dtype(dtype)) : host) {}

Tensor Stepper::Mirrored::upload(int64_t rows) const {
  const ops::RowRange used{0, rows};
  if (on_device.is_cuda()) ops::copy(used(host), used(on_device));
  return used(on_device);
}

void Stepper::Mirrored::download(int64_t rows) const {
  const ops::RowRange used{0, rows};
  if (on_device.is_cuda()) ops::copy(used(on_device), used(host));
}

Stepper::Stepper(const BorrowedModel& borrowed, KvCache& cache)
    : borrowed_(borrowed),
      setup_(borrowed.model.setup()),
      device_(borrowed.place.device),
      cache_(cache),
      cache_positions_(device_, {borrowed.plan.micro_batch_tokens()}, at::kLong),
      table_entries_(device_, {borrowed.plan.micro_batch_tokens()}, at::kLong),
      numbers_(device_, {cache.size().sequences, count_sampling_numbers(setup_.architecture.vocabulary)}, at::kFloat),
      seen_(device_, {cache.size().sequences, cache.size().capacity}, at::kLong),
      masks_(device_, {cache.size().sequences, count_mask_words(setup_.architecture.vocabulary)}, at::kInt),
      ids_(device_, {cache.size().sequences, 1 + kMostAlternatives}, at::kLong),
      log_probabilities_(device_, ids_.host.sizes(), at::kFloat) {
  // A graph cannot hold the reference implementations or LibTorch's deterministic scatters, which make the host wait,
  // nor fetches of layers, which depend on what the buffers hold. A profile cannot see into a graph.
  if (ops::runs_gpu_kernels(device_) && !borrowed.deterministic && !setup_.fetches_layers() &&
      borrowed.model.decoding().by_graph && !ops::Profile::wanted()) {
    input_image_ = ops::host_bytes(device_, count_image_bytes(setup_, cache.size().sequences));
  }
}

std::vector<Choice> Stepper::step(std::span<const Row> rows) {
  SamplingSteps steps;
  for (const Row& row : rows) steps.add(row.sampling, setup_.architecture.vocabulary);
  steps.masks = std::ranges::any_of(rows, [](const Row& row) { return row.matcher != nullptr; });
  const bool decoding = rows.front().cached > 0;
  const auto has_one_token = [](const Row& row) { return row.cached + 1 == std::ssize(row.ids); };
  std::optional<ops::Profile> profile;
  if (decoding) profile.emplace(ops::Profile::Of::DecodingStep, device_, borrowed_.place.world.rank);
  if (input_image_.defined() && decoding && std::ranges::all_of(rows, has_one_token)) {
    decode_by_graph(rows, steps);
  } else {
    ActiveMicroBatch active = borrowed_.model.begin(pack(rows, steps), 0, ForwardMode::evaluation());
    run_stage(active.buffer, [&] { compute(active, rows, steps); });
  }
  if (profile) profile->write();
  return read_choices(rows);
}

void Stepper::decode_by_graph(std::span<const Row> rows, const SamplingSteps& steps) {
  Model& model = borrowed_.model;
  // To keep the graphs few, the last row is repeated up to a multiple of what the 4-bit kernel takes at once.
  // Repeats are not possible with a recurrent layer, which would advance the row's state once for each copy.
  std::vector<Row> padded(rows.begin(), rows.end());
  const int64_t most = std::min(cache_.size().sequences, borrowed_.plan.micro_batch_tokens());
  if (rows.size() > 1 && !setup_.architecture.is_recurrent())
    padded.resize(std::min(ops::round_up(std::ssize(rows), kernels::kFusedTokens), most), rows.back());
  const MicroBatch micro_batch = pack(padded, steps);
  if (const auto known = recorded_.find({padded.size(), steps}); known != recorded_.end()) {
    const simd::SerialLibTorch serial;  // waking OpenMP's threads for RoPE's few angles can take milliseconds
    ops::Arena image(input_image_);
    const MicroBatchInput written(micro_batch, setup_, image);
    return run_stage(known->second.buffer, [&] {
      known->second.replay();
      if (!steps.masks) return;
      write_masks(rows, std::ssize(padded));
      known->second.after_masks();
    });
  }

  // The first decoding step of this shape runs as usual, and is then recorded.
  ActiveMicroBatch active = model.begin(micro_batch, 0, ForwardMode::evaluation());
  run_stage(active.buffer, [&] { compute(active, rows, steps); });
  const ops::RowRange input{0, count_image_bytes(setup_, std::ssize(padded))};  // the arena starts with the input
  const auto step = [&] {
    ops::copy(input(input_image_), input(active.kept.bytes()));
    run_layers(active, /*decoding=*/true);
    if (!steps.masks) run_head(active, steps);
  };
  Recorded& recorded = recorded_[{padded.size(), steps}] = {active.buffer, graphs_.record(step)};
  if (steps.masks) recorded.after_masks = graphs_.record([&] { run_head(active, steps); });
}

// Also fills the host buffers. Only a row's last token is a label, so the last layer and the head skip the others.
MicroBatch Stepper::pack(std::span<const Row> rows, const SamplingSteps& steps) {
  MicroBatch micro_batch;
  auto* cache_positions = cache_positions_.host.data_ptr<int64_t>();
  auto* entries = table_entries_.host.data_ptr<int64_t>();
  auto* numbers = numbers_.host.data_ptr<float>();
  auto* seen = seen_.host.data_ptr<int64_t>();
  for (const auto& [slot, ids, cached, sampling, seed, matcher] : rows) {
    micro_batch.lengths.push_back(std::ssize(ids) - cached);
    micro_batch.cache_slots.push_back(slot);
    micro_batch.add_tokens(ids, cached, std::ssize(ids));
    for (int64_t position = cached; position < std::ssize(ids); ++position) {
      *cache_positions++ = cache_.position_of(slot, position);
      *entries++ = cache_.table_entry(slot, position);
    }
    micro_batch.label_tokens.push_back(micro_batch.tokens() - 1);
    write_sampling_numbers(sampling, seed, setup_.architecture.vocabulary, numbers);
    numbers += numbers_.host.size(1);
    for (int64_t i = 0; steps.penalises && i < cache_.size().capacity; ++i)
      *seen++ = i < std::ssize(ids) && !is_picture_token(ids[i]) ? ids[i] : ids.back();
  }
  micro_batch.dropout_keys.resize(micro_batch.tokens());
  micro_batch.labels.resize(rows.size());
  return micro_batch;
}

// Runs this rank's layers and, on the last stage, chooses the tokens. The host does not wait.
void Stepper::compute(ActiveMicroBatch& active, std::span<const Row> rows, const SamplingSteps& steps) {
  run_layers(active, /*decoding=*/rows.front().cached > 0);
  if (steps.masks) write_masks(rows, active.input.labels.size(0));
  run_head(active, steps);
}

// A row without a grammar may have any token, as may the rows that pad a graph's batch.
void Stepper::write_masks(std::span<const Row> rows, int64_t padded_rows) const {
  const int64_t words = masks_.host.size(1);
  const std::span all(masks_.host.data_ptr<int32_t>(), padded_rows * words);
  std::ranges::fill(all, -1);
  simd::parallel(std::ssize(rows), [&](int64_t row) {
    if (rows[row].matcher != nullptr) rows[row].matcher->write_mask(all.subspan(row * words, words));
  });
}

void Stepper::run_layers(ActiveMicroBatch& active, bool decoding) {
  const int64_t tokens = active.input.tokens();
  const CacheUse use{cache_.layers(), cache_positions_.upload(tokens), cache_.table(), table_entries_.upload(tokens),
                     decoding};
  ops::scatter_rows(use.positions, use.entries, use.table);
  active.input.cache = use;
  borrowed_.model.forward(active);
}

void Stepper::run_head(const ActiveMicroBatch& active, const SamplingSteps& steps) {
  if (!setup_.has_head()) return;
  Model& model = borrowed_.model;
  const int64_t count = active.input.labels.size(0);
  const Tensor numbers = numbers_.upload(count);
  const Tensor seen = steps.penalises ? seen_.upload(count) : Tensor();
  const Tensor masks = steps.masks ? masks_.upload(count) : Tensor();
  ops::for_chunks(count, std::min(kRowsSampledAtOnce, setup_.chunk_tokens), [&](ops::RowRange rows) {
    const ops::Arena::Scope scope(model.scratch());
    const Tensor padded = model.head().logits(rows(active.hidden));
    const Tensor logits = padded.narrow(1, 0, setup_.architecture.vocabulary).to(at::kFloat).contiguous();
    if (const double cap = setup_.architecture.logit_cap; cap > 0) logits.div_(cap).tanh_().mul_(cap);
    choose_tokens(logits, steps,
                  {rows(numbers), rows(seen), rows(masks), rows(ids_.on_device), rows(log_probabilities_.on_device)});
  });
  ids_.download(count);
  if (steps.log_probabilities) log_probabilities_.download(count);
}

// Receives `buffer` from the pipeline's previous stage, runs `work`, and sends `buffer` to the next stage.
void Stepper::run_stage(const Tensor& buffer, const std::function<void()>& work) const {
  Group& group = borrowed_.place.replica();
  if (!setup_.embeds()) group.receive(buffer, group.rank() - 1)();
  work();
  if (!setup_.has_head()) group.send(buffer, group.rank() + 1)();
  ops::synchronize(device_);
}

// Every stage of a pipeline gets the last stage's choices.
std::vector<Choice> Stepper::read_choices(std::span<const Row> rows) const {
  const auto ids = ids_.host.accessor<int64_t, 2>();
  const auto log_probabilities = log_probabilities_.host.accessor<float, 2>();
  std::vector<Choice> choices(setup_.has_head() ? rows.size() : 0);
  for (int64_t row = 0; row < std::ssize(choices); ++row) {
    const bool asked = rows[row].sampling.log_probabilities;
    const auto read = [&](int64_t column) {
      return TokenChance{static_cast<int32_t>(ids[row][column]), asked ? log_probabilities[row][column] : 0};
    };
    choices[row].chosen = read(0);
    if (Matcher* matcher = rows[row].matcher) {
      if (choices[row].chosen.token >= 0) matcher->accept(choices[row].chosen.token);
      if (matcher->is_stuck()) choices[row].chosen.token = TokenChance::kStuck;
    }
    for (int64_t i = 1; asked && i <= std::min(kMostAlternatives, setup_.architecture.vocabulary); ++i)
      choices[row].alternatives.push_back(read(i));
  }
  return borrowed_.plan.stages.size() > 1 ? borrowed_.place.replica().gather(choices).back() : choices;
}

}  // namespace finetune
