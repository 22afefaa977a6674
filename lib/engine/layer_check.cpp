#include "engine/layer_check.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <bit>
#include <cmath>
#include <map>

#include "engine/budget.h"
#include "kernels/cached_attention.h"
#include "kernels/random.h"
#include "model/model.h"
#include "ops/device.h"
#include "ops/fused.h"
#include "ops/matmul.h"
#include "ops/rowwise.h"
#include "ops/streams.h"
#include "ops/tensors.h"

namespace finetune {

// Runs one layer of each kind in a prepared model, and the head if this rank has it, on made-up tokens. The code and
// the memory are those of a real micro-batch. Under fsdp all ranks make the same calls.
class LayerTrial {
 public:
  // Gives those layers random adapters, since a new adapter's B is zero and would hide faults.
  explicit LayerTrial(Model& model);

  // The forward pass, and with `trains` the backward pass.
  void run(int64_t tokens, bool trains);
  // Puts the adapter back, and clears its gradient.
  void finish();

  // One decoding step for that many rows, over a made-up KV cache. The object holds the micro-batch's memory.
  class DecodingStep {
   public:
    DecodingStep(LayerTrial& trial, int64_t rows);

    void draw_input() const { input_.normal_(); }
    // The layers, without the head. The host does not wait, so a graph can record the work.
    void run();
    void run_head() const;
    Tensor output() const { return active_.hidden.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true); }

   private:
    Model& model_;
    std::vector<int64_t> layers_;
    ActiveMicroBatch active_;
    Tensor input_;
    std::vector<LayerCache> cache_;
  };

 private:
  void run(int64_t index, int64_t tokens, bool trains);

  Model& model_;
  std::vector<int64_t> by_kind_;                  // from the last layer to the first
  std::vector<int64_t> trained_;                  // the same, and perhaps one more
  std::vector<std::pair<Tensor, Tensor>> saved_;  // a tensor of the adapter, and its copy on the host
};

namespace {

constexpr int64_t kRowTokens = 127;     // too few for cuDNN, whose plans take long to build
constexpr int64_t kCachedTokens = 150;  // enough for attention to split a row

// Only one chunk of tokens has labels, which bounds the head's work.
MicroBatch made_up_micro_batch(const ModelSetup& setup, int64_t tokens) {
  MicroBatch micro_batch;
  ops::for_chunks(tokens, kRowTokens, [&](ops::RowRange row) { micro_batch.lengths.push_back(row.count); });
  for (int64_t token = 0; token < tokens; ++token) {
    micro_batch.input_ids.push_back(
        static_cast<int64_t>(kernels::hash_combine(0, token) % setup.architecture.vocabulary));
    micro_batch.positions.push_back(token % kRowTokens);
    micro_batch.dropout_keys.push_back(token);
    if (token >= setup.chunk_tokens) continue;
    micro_batch.label_tokens.push_back(token);
    micro_batch.labels.push_back(micro_batch.input_ids.back());
  }
  return micro_batch;
}

// Each row is at another position.
MicroBatch made_up_decoding(int64_t rows) {
  const std::vector<int64_t> zeros(rows);
  MicroBatch micro_batch{std::vector<int64_t>(rows, 1), {}, zeros, {}, zeros, {}, zeros};
  for (int64_t row = 0; row < rows; ++row) {
    micro_batch.positions.push_back(kCachedTokens - (row * 37 % kCachedTokens));
    micro_batch.label_tokens.push_back(row);
    micro_batch.cache_slots.push_back(row);
  }
  return micro_batch;
}

LayerCache made_up_cache(ModelSetup setup, int64_t layer, int64_t rows, const Tensor& table) {
  setup.layers = {layer, layer + 1};
  const int64_t bytes = cache_bytes(setup, {.sequences = rows, .tokens = table.size(0)});
  LayerCache cache =
      lay_out_cache(setup, rows, table.size(0), at::empty({bytes}, table.options().dtype(at::kByte))).front();
  if (cache.keys.defined()) cache.keys.normal_();
  return cache;
}

}  // namespace

// Of each kind, the last of the layers with the most LoRA ranks: the first layer would skip its input's gradient. The
// model's last layer runs other kernels, on its labels alone, so another layer of its kind is tried too.
LayerTrial::LayerTrial(Model& model) : model_(model) {
  const LayerRange layers = model.setup_.layers;
  const Architecture& architecture = model.setup_.architecture;
  const auto ranks = [&](int64_t layer) {
    int64_t total = 0;
    for (const LoraGroup& group : model.lora_of(layer)) total += group.lora_ranks();
    return total;
  };
  std::map<size_t, int64_t> widest;  // by kind
  for (int64_t layer = layers.first; layer < layers.end; ++layer) {
    int64_t& chosen = widest.try_emplace(architecture.kind_of(layer), layer).first->second;
    if (ranks(layer) >= ranks(chosen)) chosen = layer;
  }
  for (const auto& [kind, layer] : widest) by_kind_.push_back(layer);
  std::ranges::sort(by_kind_, std::greater());
  trained_ = by_kind_;
  for (int64_t layer = by_kind_[0] - 1; by_kind_[0] + 1 == architecture.depth() && layer >= layers.first; --layer) {
    if (architecture.kind_of(layer) != architecture.kind_of(by_kind_[0])) continue;
    trained_.push_back(layer);
    break;
  }
  for (const int64_t layer : trained_) {
    for (const LoraGroup& group : model.lora_of(layer)) {
      for (const ops::LoraModule& module : group.modules) {
        saved_.insert(saved_.end(), {{module.a, module.a.cpu()}, {module.b, module.b.cpu()}});
        module.a.normal_(0, 1 / std::sqrt(module.a.size(-1)));
        module.b.normal_(0, 0.25 / std::sqrt(module.lora_rank()) / std::max(module.scale, 1.0));
      }
    }
  }
}

void LayerTrial::run(int64_t tokens, bool trains) {
  model_.dequantiser_.forget_kept_layers();  // so that dequantising them is tried too
  for (const int64_t layer : trained_) {
    run(layer, tokens, trains);
    model_.dequantiser_.stop();
  }
}

void LayerTrial::run(int64_t index, int64_t tokens, bool trains) {
  const ModelSetup& setup = model_.setup_;
  ActiveMicroBatch active = model_.begin(made_up_micro_batch(setup, tokens), 0, {.training = trains});
  active.buffer.normal_();
  ops::clear(model_.gradients_);  // a faulty kernel may have left NaN, which would look like the model's own
  model_.dequantiser_.set_form(model_.form_for(active));
  ops::Arena arena = trains && setup.offloads(index) ? active.offload->open(index) : active.kept;
  const Layer layer = model_.layer(index, active, arena);
  layer.forward(active.hidden);
  if (index == trained_[0] && setup.has_head() && model_.adapter_.style().scalar != ScalarUse::Reward) {
    const Tensor& labels = active.input.labels;
    model_.refresh_embeddings();
    const Tensor loss = at::zeros({1}, active.hidden.options().dtype(at::kDouble));
    model_.head().loss(active.hidden.narrow(0, 0, labels.size(0)), {labels}, trains ? 1 : 0, {loss});
  }
  if (!trains) return;
  const ops::Arena::Scope scope(model_.scratch_);
  const ops::Operand gradient = model_.context_.with_fp8(active.hidden);
  ops::cast_to_fp8(gradient);
  layer.backward(gradient);
}

void LayerTrial::finish() {
  for (const auto& [tensor, copy] : saved_) tensor.copy_(copy);
  ops::clear(model_.gradients_);
}

// The rows share their cached keys: a row attends to the made-up cache, and to the new keys up to its own.
LayerTrial::DecodingStep::DecodingStep(LayerTrial& trial, int64_t rows)
    : model_(trial.model_),
      layers_(trial.by_kind_),
      active_(model_.begin(made_up_decoding(rows), 0, ForwardMode::evaluation())),
      input_(at::empty(active_.buffer.sizes(), active_.buffer.options()).normal_()) {
  const ModelSetup& setup = model_.setup_;
  const Tensor table = at::arange(kCachedTokens + rows, active_.input.positions.options());
  const Tensor own = table.narrow(0, kCachedTokens, rows);
  cache_.resize(setup.layers.size());
  for (const int64_t layer : layers_) cache_[layer - setup.layers.first] = made_up_cache(setup, layer, rows, table);
  active_.input.cache = {cache_, own, table, own, /*decoding=*/true};
}

void LayerTrial::DecodingStep::run() {
  ops::copy(input_, active_.buffer);
  for (const LayerCache& cache : cache_) {  // so that every run starts from the same recurrent states
    if (cache.history.defined()) cache.history.fill_(0.5);
    if (cache.states.defined()) cache.states.fill_(0.01);
  }
  model_.dequantiser_.set_form(model_.form_for(active_));
  for (const int64_t layer : layers_) {
    const ops::Arena::Scope scope(active_.kept);
    model_.layer(layer, active_, active_.kept).forward(active_.hidden);
    model_.dequantiser_.stop();
  }
}

void LayerTrial::DecodingStep::run_head() const {
  const ModelSetup& setup = model_.setup_;
  if (!setup.has_head()) return;
  const ops::Arena::Scope scope(model_.scratch_);
  model_.head().logits(active_.hidden.slice(0, 0, std::min(kRowsSampledAtOnce, setup.chunk_tokens)));
}

namespace {

using Fusing = ops::fused::Policy;

constexpr double kSecondsOfTimingMatmuls = 4;
constexpr double kSecondsOfTimingDecoding = 1;
constexpr int64_t kComparedTokens = 77;  // few enough for the reference implementations; fills no tile
constexpr int64_t kMostMadeUpStateValues = 8 << 20;
constexpr int64_t kLeastTunedTokens = 16;
constexpr std::array<int64_t, 5> kDecodedRows = {1, 8, 16, 32, 64};  // at which the decoding kernels change their tiles

// Layers of one kind may differ in their formats, so the layer that is tried does not stand for the others.
void exercise_packed_formats(const ModelSetup& setup, at::Device device) {
  at::Generator generator = at::detail::createCPUGenerator(1);
  std::vector<kernels::PackedFormat> tried;
  for (const auto& [module, format] : setup.architecture.stored_packing.value().modules) {
    if (std::ranges::count(tried, format) > 0) continue;
    tried.push_back(format);
    const int64_t rows = std::ssize(tried);  // a shape is compared only once
    ops::Arena arena(device, 1 << 20);
    const ops::Packed weight = ops::Packed::take(arena, format, rows, 512);
    ops::make_up(weight, generator);
    ops::dequantise(weight, arena.take({rows, 512}, setup.dtype));
  }
}

// A run's first kernels are those that quantise its weights, and its last is the optimizer's.
void exercise_other_kernels(const ModelSetup& setup, at::Device device) {
  const auto random = [&](at::IntArrayRef shape) { return at::empty(shape, device).normal_(); };
  if (setup.quantization) new_matrix(device, {setup.quantization, setup.dtype, 320, 256})->quantise(random({320, 256}));
  if (setup.architecture.stored_packing) exercise_packed_formats(setup, device);
  if (!setup.trains) return;
  constexpr int64_t kCount = 70001;
  ops::OptimizerStep step{
      .unscale = 1, .max_norm = 1e3, .max_value = INFINITY, .keep = 0.9F, .admit = 0.1F, .mix = 0.8F};
  step.beta2 = step.second_correction = step.step_size = step.boost = step.eps = 0.5F;
  ops::optimize({random({kCount}), random({kCount}), random({kCount}), random({kCount}).abs_(), random({kCount})}, step,
                random({1}));
}

class LayerChecker {
 public:
  LayerChecker(Model& model, bool times)
      : model_(model), setup_(model.setup()), device_(model.parameters().device()), times_(times), trial_(model) {}

  // Later kernels take these kernels' results as addresses, so no layer may run until they are known to be sound.
  bool check_routing() {
    const ExpertsSpec experts = setup_.architecture.experts();
    if (experts.count == 0) return true;
    ops::ReferenceComparison comparison(setup_.dtype);
    const auto zeros = [&](at::IntArrayRef shape, at::ScalarType dtype) {
      return at::zeros(shape, at::device(device_).dtype(dtype));
    };
    const int64_t tokens = setup_.chunk_tokens;
    const ops::Routing routing{zeros({tokens, experts.count}, setup_.dtype).normal_(),
                               zeros({tokens, experts.chosen}, at::kInt), zeros({tokens, experts.chosen}, at::kFloat),
                               zeros({tokens}, at::kFloat), experts.renormalise};
    ops::route(routing);
    ops::sort_slots(routing.choices,
                    {zeros({tokens * experts.chosen}, at::kInt), zeros({experts.count + 1}, at::kInt)});
    condemn(comparison.take_failures());
    return verdict_.faults.empty();
  }

  void tune_matmuls() {
    const ops::MatmulTuner tuner(times_ ? kSecondsOfTimingMatmuls : 0);
    run_every_size(Fusing::Never);
    drop(tuner.failures());
  }

  // The separate ops come first, as they stand in for a faulty fused op.
  void compare_with_references() {
    ops::ReferenceComparison comparison(setup_.dtype);
    const int64_t tokens = std::min(kComparedTokens, setup_.micro_batch_tokens);
    exercise_other_kernels(setup_, device_);
    run(tokens, Fusing::Never);
    if (const ExpertsSpec experts = setup_.architecture.experts(); experts.count > 0) {  // the other tiles need more
      const int64_t more = tokens + (kernels::kFewSlots * experts.count / experts.chosen);
      run(std::min(more, setup_.micro_batch_tokens), Fusing::Never);
    }
    condemn(comparison.take_failures());
    run(tokens, Fusing::Always);
    for (const ops::CheckResult& failure : comparison.take_failures()) {
      if (!failure.op.starts_with("fused")) {
        condemn({failure});
      } else if (ops::fused::Choices::of_process().banned.insert(failure.op).second) {
        drop({failure});
      }
    }
    verdict_.conclusive = comparison.conclusive();
  }

  void time_fusions() {
    if (times_) run_every_size(Fusing::Measure);
  }

  // Decoding can multiply by the 4-bit codes directly. If those kernels are faulty, weights are dequantised first.
  void check_decoding() {
    const auto too_wide = [](const ops::AttentionSetup& each) { return each.head_size > kernels::kLargestCachedHead; };
    if (std::ranges::any_of(setup_.attention, too_wide)) return;  // which generation refuses
    const int64_t usual = model_.decoding().most_rows_from_codes;
    {
      const ops::MatmulTuner tuner(times_ ? kSecondsOfTimingDecoding : 0);
      decode_every_size(/*most_rows_from_codes=*/0);
      drop(tuner.failures());
    }
    const bool sound = decodes_like_references(usual);
    model_.decoding().most_rows_from_codes = sound ? usual : 0;
    if (!times_ || setup_.fetches_layers() || !verdict_.conclusive) return;  // such runs record no graph
    check_graph();
    if (sound && model_.decoding().by_graph) model_.decoding().most_rows_from_codes = rows_that_gain_from_codes(usual);
  }

  LayerVerdict finish() {
    trial_.finish();
    return verdict_;
  }

 private:
  void run(int64_t tokens, Fusing policy) {
    const ops::fused::WithPolicy fusing(policy);
    trial_.run(tokens, setup_.trains);
    if (setup_.trains && setup_.fp8) trial_.run(tokens, /*trains=*/false);  // evaluation is in 16 bits
  }

  // Every power of two of tokens that a micro-batch can have, since the fastest kernel depends on the size.
  void run_every_size(Fusing policy) {
    for (auto tokens = static_cast<uint64_t>(setup_.micro_batch_tokens); tokens >= kLeastTunedTokens;
         tokens = std::bit_floor(tokens - 1)) {
      run(static_cast<int64_t>(tokens), policy);
    }
  }

  // The made-up states must fit in the memory that the plan leaves for the libraries.
  int64_t most_decoded_rows() const {
    int64_t rows = setup_.micro_batch_tokens;
    for (const DeltaRuleSpec& rule : setup_.architecture.blocks_of<DeltaRuleSpec>())
      rows =
          std::clamp<int64_t>(kMostMadeUpStateValues / (rule.value_heads * rule.key_size * rule.value_size), 1, rows);
    return rows;
  }

  void decode_every_size(int64_t most_rows_from_codes) {
    model_.decoding().most_rows_from_codes = most_rows_from_codes;
    for (const int64_t rows : kDecodedRows) {
      if (rows > most_decoded_rows()) break;
      LayerTrial::DecodingStep step(trial_, rows);
      step.run();
      step.run_head();
    }
  }

  // Whether the kernels that read the codes agree. Nothing can stand in for the other kernels.
  bool decodes_like_references(int64_t most_rows_from_codes) {
    ops::ReferenceComparison comparison(setup_.dtype);
    decode_every_size(0);
    condemn(comparison.take_failures());
    decode_every_size(most_rows_from_codes);
    verdict_.conclusive = verdict_.conclusive && comparison.conclusive();
    const std::vector<ops::CheckResult> failures = comparison.take_failures();
    if (!failures.empty()) drop({failures.front()});
    return failures.empty();
  }

  // The input is drawn after the recording, so that a replay that does nothing is caught too.
  void check_graph() {
    LayerTrial::DecodingStep step(trial_, 1);
    step.run();
    ops::Graphs graphs;
    const ops::Graphs::Replay replay = graphs.record([&] { step.run(); });
    step.draw_input();
    replay();
    const Tensor replayed = step.output();
    step.run();
    const ops::CheckResult result{"a decoding step as a CUDA graph", ops::relative_error(replayed, step.output()),
                                  ops::tolerance_in_a_run(setup_.dtype)};
    model_.decoding().by_graph = result.passed();
    if (!result.passed()) drop({result});
  }

  // Times multiplying by the codes against dequantising first, both as graphs. The codes win with few rows, if at all.
  int64_t rows_that_gain_from_codes(int64_t most) {
    if (setup_.format().direct != DirectMatmul::FewTokens) return most;
    int64_t gaining = 0;
    for (const int64_t rows : kDecodedRows) {
      if (rows > std::min(most, most_decoded_rows())) break;
      LayerTrial::DecodingStep step(trial_, rows);
      ops::Graphs graphs;
      std::vector<ops::Graphs::Replay> ways;
      for (const int64_t limit : {most, int64_t{0}}) {
        model_.decoding().most_rows_from_codes = limit;
        step.run();
        ways.push_back(graphs.record([&] { step.run(); }));
        ways.back()();
      }
      const std::vector<double> seconds = ops::seconds_on_gpu(device_, ways);
      if (seconds[0] > seconds[1]) return gaining;
      gaining = rows;
    }
    return most;
  }

  void condemn(const std::vector<ops::CheckResult>& failures) {
    std::ranges::move(ops::describe_failures(failures), std::back_inserter(verdict_.faults));
  }
  void drop(const std::vector<ops::CheckResult>& failures) {
    std::ranges::move(ops::describe_failures(failures), std::back_inserter(verdict_.dropped));
  }

  Model& model_;
  const ModelSetup& setup_;
  at::Device device_;
  bool times_;
  LayerTrial trial_;
  LayerVerdict verdict_;
};

}  // namespace

LayerVerdict try_layer(Model& model, const LayerCheck& check) {
  LayerChecker checker(model, check.times);
  if (!checker.check_routing()) return checker.finish();
  checker.tune_matmuls();
  checker.compare_with_references();
  checker.time_fusions();
  if (check.generates) checker.check_decoding();
  return checker.finish();
}

}  // namespace finetune
