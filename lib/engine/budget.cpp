#include "engine/budget.h"

#include <algorithm>
#include <bit>

#include "ops/checks.h"
#include "ops/dispatch.h"
#include "ops/matmul.h"
#include "weights/base_weights.h"

namespace finetune {
namespace {

// The most that a reference implementation or a matmul holds for a moment.
int64_t cpu_workspace(const ModelSetup& setup, const AdapterLayout& adapter) {
  const int64_t spare = adapter.max_lora_rank() + setup.lora_rank_multiple();
  const bool dora = adapter.style().dora;
  const Architecture& model = setup.architecture;
  const bool converts = setup.dtype != at::kFloat && (setup.plain_kernels || setup.fp8 || dora);  // to float32
  const auto product = [&](int64_t tokens, int64_t in, int64_t out) {
    const int64_t scales = in * out / 4;  // while a 4-bit weight is dequantised
    return std::max(
        {scales,
         converts ? 4 * (((in + spare) * (out + spare)) + (tokens * (in + out + spare + std::min(in, out)))) : 0,
         ops::reference_workspace_bytes(at::kCPU, tokens, std::max(in, out))});
  };
  int64_t most =
      std::max(converts ? product(VocabularyHead::chunk_tokens(setup), model.hidden, model.vocabulary + 64) : 0,
               ops::reference_workspace_bytes(at::kCPU, setup.chunk_tokens, model.vocabulary) / 2);
  for (const Projection& projection : model.projections()) {
    const int64_t tokens = projection.before_mixing ? setup.micro_batch_tokens : setup.chunk_tokens;
    most = std::max(most, product(tokens, projection.in, projection.out));
    if (projection.role != ModuleRole::Experts || !setup.plain_kernels) continue;
    most = std::max(most, ops::reference_workspace_bytes(at::kCPU, INT32_MAX, std::max(projection.in, projection.out)));
  }
  if (setup.plain_kernels && !model.blocks_of<DeltaRuleSpec>().empty())
    most = std::max(most, ops::kDeltaReferenceBytes);
  int64_t to_save = 0;  // a copy of the experts' B in PEFT's order
  for (const AdapterTensor& tensor : adapter.tensors())
    to_save += tensor.is_of_experts() && tensor.scale != 0 ? 4 * tensor.size() : 0;
  return std::max(most, to_save);
}

// LibTorch's pinned allocator rounds each block up to a power of two, and keeps it. So the blocks of all sizes up to
// the largest take less than twice that one.
int64_t staging_bytes(const ModelSetup& setup, int in_flight) {
  constexpr int64_t kWeightsAndIndices = 96 << 20;  // WeightReader's two pieces, and the micro-batches' small uploads
  const Architecture& model = setup.architecture;
  const int64_t features = setup.sees_pictures ? model.hidden + setup.deep_width() : 0;
  const uint64_t looked_up =
      setup.micro_batch_tokens * ((model.depth() * model.layer_input_size) + features) * c10::elementSize(setup.dtype);
  if (looked_up == 0 || !setup.embeds()) return kWeightsAndIndices;
  return kWeightsAndIndices + (2 * static_cast<int64_t>(std::bit_ceil(looked_up)) * (in_flight + 1));
}

int64_t later_bytes(const ModelSetup& setup, const LaterUse& later, const Budget& budget) {
  const CacheSize& cache = later.cache;
  const int64_t generator =
      cache.sequences > 0 ? generator_bytes(setup, cache) + cache_bytes(setup, {1, cache.capacity, cache.capacity}) : 0;
  return (later.models * (budget.model.fixed + budget.activations)) + (later.cache_shares * generator);
}

}  // namespace

// Layers of one kind, with the same checkpointing and adapters, take the same scratch space. So the dry run computes
// only one of them, and for the others counts just what they keep. A rank's first and last layers run other ops.
bool DryRun::repeats_an_earlier_layer(int64_t layer) const {
  const ModelSetup& setup = model_.setup_;
  if (layer + 1 == setup.layers.end) return false;
  const auto shape = [](const ops::LoraModule& module) { return std::pair{module.first_out, module.lora_rank()}; };
  const auto alike = [&](const LoraGroup& one, const LoraGroup& other) {
    return std::ranges::equal(one.modules, other.modules, {}, shape, shape);
  };
  for (int64_t earlier = layer - 1; earlier > setup.layers.first; --earlier) {
    if (setup.architecture.kind_of(earlier) == setup.architecture.kind_of(layer) &&
        setup.recompute[earlier] == setup.recompute[layer] &&
        std::ranges::equal(model_.lora_of(earlier), model_.lora_of(layer), alike))
      return true;
  }
  return false;
}

Footprint DryRun::measure(const ModelSetup& setup, bool training) {
  model_.setup_ = setup;
  model_.scratch_ = {};
  model_.slots_.assign(1, {});
  model_.skips_layer_ = [this](int64_t layer) { return repeats_an_earlier_layer(layer); };

  // Arenas are stacks, so a micro-batch with fewer tokens or labels, or no backward pass, needs no more than this one.
  const std::vector<int64_t> zeros(setup.micro_batch_tokens);
  const MicroBatch largest{{setup.micro_batch_tokens}, {}, zeros, zeros, zeros, zeros, zeros, zeros, {}, {}, zeros};
  ActiveMicroBatch active = model_.begin(largest, 0, {.training = training, .fp8 = setup.trains});
  model_.forward(active);
  if (setup.has_head()) model_.score(active, largest, HostLoss({}));  // which takes more than NextTokenLoss
  if (training) model_.backward(active);
  const auto& [kept, parked] = model_.slots_.front();
  return {model_.frozen_.peak(), model_.fixed_.peak(), kept.peak(), parked.peak(), model_.scratch_.peak()};
}

int64_t cache_bytes(const ModelSetup& setup, const CacheSize& cache) {
  return recurrent_state_bytes(setup, cache.sequences) + (cache.tokens * bytes_per_cached_token(setup));
}

// The sequences' states may take half of what one full sequence leaves.
CacheSize fit_cache(const ModelSetup& setup, CacheSize cache, int64_t bytes) {
  const int64_t spare = bytes - cache_bytes(setup, {1, cache.capacity, cache.capacity});
  while (cache.sequences > 1 && recurrent_state_bytes(setup, cache.sequences) - recurrent_state_bytes(setup, 1) >
                                    std::max<int64_t>(spare, 0) / 2)
    cache.sequences = (cache.sequences + 1) / 2;
  const int64_t for_keys = bytes - recurrent_state_bytes(setup, cache.sequences);
  const int64_t per_token = bytes_per_cached_token(setup);
  if (per_token > 0 || for_keys < 0) cache.tokens = std::min(cache.tokens, for_keys / std::max<int64_t>(per_token, 1));
  return cache;
}

// Each sequence has its cache indices and its tokens as int64, a row of random numbers and a mask. A sort's temporaries
// bound those of sampling; on a GPU, the graphs have a second set.
int64_t generator_bytes(const ModelSetup& setup, const CacheSize& cache) {
  constexpr int64_t kBytesPerLogit = 48;
  const int64_t logits =
      setup.has_head() ? std::min(cache.sequences, kRowsSampledAtOnce) * setup.architecture.vocabulary : 0;
  return (cache.sequences * ((16 * cache.capacity) + (8 << 10) + (setup.architecture.vocabulary / 8))) +
         (16 * setup.micro_batch_tokens) + (logits * kBytesPerLogit * (setup.target == at::kCUDA ? 2 : 1));
}

Budget measure_budget(DryRun& dry_run, const ModelSetup& setup, const Workload& workload, int in_flight) {
  const AdapterLayout& adapter = dry_run.adapter();
  const Architecture& model = setup.architecture;
  const bool gpu = setup.target == at::kCUDA;
  const int64_t adapter_bytes = 4 * adapter.size();
  Budget budget{.model = dry_run.measure(setup, setup.trains),
                .in_flight = in_flight,
                .optimizer = setup.trains ? ((gpu ? 3 : 4) + (!gpu && workload.removes ? 1 : 0)) * adapter_bytes : 0,
                .loading = std::max(BaseWeights::loading_bytes(setup), gpu ? 0 : adapter_bytes)};
  if (workload.has_reference) budget.optimizer += adapter_bytes;
  if (workload.cache.sequences > 0) {
    const Footprint generating = dry_run.measure(setup, /*training=*/false);
    budget.model.scratch = std::max(budget.model.scratch, generating.scratch);
    budget.model.forward_only = generating.kept;
    budget.model.cache = cache_bytes(setup, {1, workload.cache.capacity, workload.cache.capacity});
    budget.others = generator_bytes(setup, workload.cache);
  }
  budget.others += workload.other_models;
  budget.tower_stays = workload.pictures.tower_stays;
  budget.tower = budget.tower_stays && !setup.embeds() ? 0 : workload.pictures.tower.total();
  budget.activations =
      budget.model.scratch + budget.model.activations(in_flight) + (gpu ? 0 : in_flight * budget.model.parked);
  budget.later = later_bytes(setup, workload.later, budget);
  if (gpu) {
    budget.offloaded = in_flight * budget.model.parked;
    budget.staging = staging_bytes(setup, in_flight);
    budget.adapter = setup.trains ? adapter_bytes : 0;
  }

  const bool windowed = std::ranges::any_of(model.blocks_of<AttentionSpec>(), [&](const AttentionSpec& spec) {
    return spec.window > 0 && spec.window < workload.longest_row;
  });
  const bool two_way = std::ranges::any_of(model.blocks_of<AttentionSpec>(),
                                           [&](const AttentionSpec& spec) { return setup.sees_both_ways(spec); });
  int64_t attention = 0;
  for (const ops::AttentionSetup& each : setup.attention) {
    attention =
        std::max(attention, ops::Attention::workspace_bytes(each, {setup.micro_batch_tokens, workload.longest_row,
                                                                   workload.longest_prefix, windowed, two_way}));
    if (gpu && !setup.plain_kernels) budget.checking = std::max(budget.checking, ops::AttentionCheck::bytes(each));
  }
  // On a GPU, reference implementations run in the self-check, in blocks of a fixed size.
  budget.library = std::max(
      attention, gpu ? ops::reference_workspace_bytes(at::kCUDA, INT32_MAX, 1) : cpu_workspace(setup, adapter));
  budget.workspace = gpu ? ops::matmul_workspace_bytes() : 0;
  // Each micro-batch also has attention's indices. Shared prefixes usually need far fewer than this allows.
  const int64_t index_bytes = workload.longest_prefix > 0 || setup.sees_pictures ? 256 : 32;
  budget.slack = (index_bytes * std::ssize(setup.attention) * in_flight * setup.micro_batch_tokens) +
                 (gpu ? int64_t{128} << 20 : 64 << 10);
  return budget;
}

}  // namespace finetune
