#include "model/dequantiser.h"

#include <algorithm>

#include "ops/matmul.h"
#include "ops/tensors.h"

namespace finetune {

using ops::Direction;

namespace {

bool belongs_to(const Projection& projection, Dequantiser::Phase phase) {
  return projection.before_mixing == (phase == Dequantiser::Phase::Mixing);
}

bool suits_one_kernel(const FrozenMatrices& matrices, const ModelSetup& setup) {
  return std::ranges::all_of(matrices, [&](const auto& matrix) {
    return matrix->four_bit() != nullptr &&
           ops::suits_four_bit_projection(setup.target, setup.dtype, matrix->shape()[1]);
  });
}

// A fetch could overwrite the codes before the matmul has read them.
bool matmul_reads_codes(const FrozenMatrices& matrices, const ModelSetup& setup) {
  return !setup.fetches_layers() && std::ranges::all_of(matrices, [&](const auto& matrix) {
    return matrix->four_bit() != nullptr &&
           ops::suits_matmul_with_codes(setup.target, setup.dtype, matrix->shape()[0], matrix->shape()[1]);
  });
}

void fill(const MatmulWeights& target, const FrozenMatrices& frozen, bool plain, bool transposed) {
  for (int64_t first = 0; const auto& matrix : frozen) {
    const ops::RowRange rows{first, matrix->shape()[0]};
    if (plain) matrix->dequantise(rows(target.weight), 1 / target.scale);
    if (transposed) matrix->dequantise(rows(target.transposed.t()), 1 / target.scale);
    first += rows.count;
  }
}

}  // namespace

// Each phase has one buffer, as large as any kind of layer needs.
Dequantiser::Dequantiser(const ModelSetup& setup, BaseWeights& base, const std::vector<LayerLora>& lora, int64_t spare,
                         bool dora, ops::Arena& arena)
    : setup_(setup),
      base_(base),
      lora_(lora),
      spare_(spare),
      has_experts_(setup.architecture.experts().count > 0),
      stream_(arena.device()),
      fp8_scales_(lora.size()) {
  std::array<int64_t, 2> sizes{};
  int64_t largest = 0;
  size_t sites = 0;
  for (const LayerSpec& kind : setup.architecture.kinds()) {
    std::array<ops::Arena, 2> measures;
    for (const Projection& projection : kind.projections) {
      const size_t phase = projection.before_mixing;
      take_scratch(projection, dora, measures[phase]);
      sizes[phase] = std::max(sizes[phase], measures[phase].peak());
      if (projection.role != ModuleRole::Experts) largest = std::max(largest, projection.out * projection.in);
    }
    sites = std::max(sites, kind.projections.size());
  }
  const std::array buffers = {arena.take({sizes[0]}, at::kByte), arena.take({sizes[1]}, at::kByte)};
  for (const LayerSpec& kind : setup.architecture.kinds()) {
    std::array within = {ops::Arena(buffers[0]), ops::Arena(buffers[1])};
    std::vector<Scratch>& scratch = scratch_.emplace_back();
    for (const Projection& projection : kind.projections)
      scratch.push_back(take_scratch(projection, dora, within[projection.before_mixing]));
  }
  current_.fill(std::vector<MatmulWeights>(sites));
  if (dora) merged_ = arena.take({largest}, setup.dtype);
}

MatmulWeights Dequantiser::take_wide(const Projection& projection, ops::Arena& arena) const {
  if (projection.role == ModuleRole::Experts) return {};
  const int64_t in = projection.in;
  const int64_t out = projection.out;
  const Tensor whole = arena.take({out + spare_, in + spare_}, setup_.dtype);
  return {.weight = whole.slice(0, 0, out).slice(1, 0, in),
          .a = whole.slice(0, out).slice(1, 0, in),
          .b = whole.slice(0, 0, out).slice(1, in)};
}

Dequantiser::Scratch Dequantiser::take_scratch(const Projection& projection, bool dora, ops::Arena& arena) const {
  const int64_t in = projection.in;
  const int64_t out = projection.out;
  Scratch scratch{take_wide(projection, arena)};
  if (takes_fp8(projection)) {
    ops::Arena bytes(scratch.wide.weight.as_strided({(out + spare_) * (in + spare_)}, {1}).view(at::kByte));
    scratch.fp8 = {bytes.take({out, in}, at::kFloat8_e4m3fn), bytes.take({in, out}, at::kFloat8_e4m3fn), 1,
                   arena.take({spare_, in}, setup_.dtype), arena.take({out, spare_}, setup_.dtype)};
  }
  if (dora) {
    scratch.wide.norms = arena.take({out}, at::kFloat);
    scratch.wide.gains = arena.take({out}, at::kFloat);
  }
  return scratch;
}

// In FP8 the adapter lies apart from the weight, so the adapter's matrices stay in the shared scratch.
std::vector<Dequantiser::Kept> Dequantiser::take_kept(size_t kind, ops::Arena& arena) const {
  std::vector<Kept> kept;
  for (const Projection& projection : setup_.architecture.kinds()[kind].projections) {
    MatmulWeights weights = takes_fp8(projection) ? scratch_[kind][projection.site].fp8 : take_wide(projection, arena);
    for (Tensor* weight : {&weights.weight, &weights.transposed}) {
      if (takes_fp8(projection)) *weight = arena.take(weight->sizes(), at::kFloat8_e4m3fn);
    }
    kept.push_back({weights});
  }
  return kept;
}

int64_t Dequantiser::bytes_to_keep_a_layer() const {
  ops::Arena measure;
  for (size_t kind = 0; kind < scratch_.size(); ++kind) {
    const ops::Arena::Scope one_kind(measure);
    take_kept(kind, measure);
  }
  return measure.peak();
}

void Dequantiser::keep_layers(ops::Arena& arena) {
  kept_.clear();
  for (int64_t local = 0; local < setup_.dequantised_layers; ++local)
    kept_.push_back(take_kept(setup_.architecture.kind_of(setup_.layers.first + local), arena));
}

void Dequantiser::forget_kept_layers() {
  for (std::vector<Kept>& layer : kept_) {
    for (Kept& kept : layer) kept.filled = false;
  }
}

// One scale for each projection is enough: E4M3's range is far wider than the rows of a weight differ.
void Dequantiser::measure_fp8_scales() {
  for (int64_t layer = setup_.layers.first; setup_.fp8 && layer < setup_.layers.end; ++layer) {
    std::vector<double>& scales = fp8_scales_[layer - setup_.layers.first] = {};
    const FrozenLayer& frozen = base_.layer(layer);
    for (const Projection& projection : setup_.architecture.layer(layer).projections) {
      double largest = 1e-20;
      for (const auto& matrix : frozen.matrices[projection.site]) {
        if (takes_fp8(projection)) largest = std::max(largest, ops::magnitude_bound(*matrix->four_bit()));
      }
      scales.push_back(largest / kernels::kLargestFp8);
    }
  }
}

void Dequantiser::advance(int64_t layer, Phase phase, Direction direction) {
  const Turn turn{layer, phase, direction};
  if (form_ == Form::Frozen) return prepare(turn);
  if (started_ != turn) start(turn);
  stream_.join();
  for (const Projection& projection : setup_.architecture.layer(layer).projections) {
    if (merged_.defined() && belongs_to(projection, phase)) measure_gains(layer, projection);
  }

  const bool forward = direction == Direction::Forward;
  Turn next{layer, phase == Phase::PerToken ? Phase::Mixing : Phase::PerToken, direction};
  if (forward == (phase == Phase::PerToken)) next.layer += forward ? 1 : -1;
  started_.reset();
  if (setup_.layers.contains(next.layer)) start(next);
}

void Dequantiser::stop() {
  if (std::exchange(started_, std::nullopt)) stream_.join();
}

void Dequantiser::start(const Turn& turn) {
  stream_.run([&] { prepare(turn); });
  started_ = turn;
}

// A fetch may overwrite the layer before this one. Going forward, that layer's experts are still being read while this
// layer's first phase is prepared.
void Dequantiser::prepare(const Turn& turn) {
  const FrozenLayer& frozen = base_.layer(turn.layer);
  const bool forward = turn.direction == Direction::Forward;
  if (!forward || turn.phase == Phase::PerToken || !has_experts_) base_.prefetch(turn.layer, turn.direction);
  for (const Projection& projection : setup_.architecture.layer(turn.layer).projections) {
    if (belongs_to(projection, turn.phase)) prepare(turn, projection, frozen);
  }
}

void Dequantiser::prepare(const Turn& turn, const Projection& projection, const FrozenLayer& layer) {
  const int64_t local = turn.layer - setup_.layers.first;
  const size_t site = projection.site;
  const LoraGroup& lora = lora_[local][site];
  MatmulWeights& result = current_[projection.before_mixing][site];
  if (projection.role == ModuleRole::Experts) {
    result = {.lora = &lora, .experts = &layer.experts[site]};
    return;
  }
  const FrozenMatrices& frozen = layer.matrices[site];
  const bool fp8 = form_ == Form::Fp8 && takes_fp8(projection);
  const bool is_kept = local < std::ssize(kept_) && form_ == (setup_.fp8 ? Form::Fp8 : Form::Wide);
  const Scratch& scratch = scratch_[setup_.architecture.kind_of(turn.layer)][site];
  const MatmulWeights& target = is_kept ? kept_[local][site].weights : (fp8 ? scratch.fp8 : scratch.wide);
  const bool scaled = fp8 && !fp8_scales_[local].empty();  // a dry run measures no scales
  result = {target.weight, target.transposed, scaled ? fp8_scales_[local][site] : 1};

  const bool transposes = fp8 && turn.direction == Direction::Backward;
  if (form_ == Form::Frozen) {
    result.frozen = &frozen;
    result.one_kernel = suits_one_kernel(frozen, setup_);
    // On a CPU, copying the adapter into place would take longer than multiplying by it.
    if (result.one_kernel || setup_.target == at::kCPU) result.lora = &lora;
  } else if (!fp8 && !merged_.defined() && matmul_reads_codes(frozen, setup_)) {
    result.codes = &frozen;
  } else if (!is_kept) {
    fill(result, frozen, !transposes || setup_.replays(turn.layer), transposes);
  } else if (!std::exchange(kept_[local][site].filled, true)) {
    fill(result, frozen, /*plain=*/true, /*transposed=*/fp8);
  }

  if (lora.modules.empty()) return;
  if (result.lora != nullptr) {
    result.a = lora.a;
    return;
  }
  const int64_t lora_ranks = ops::round_up(lora.lora_ranks(), setup_.lora_rank_multiple());
  result.a = target.a.narrow(0, 0, lora_ranks);
  result.b = target.b.narrow(1, 0, lora_ranks);
  ops::place_lora(lora.modules, result.a, result.b);
}

// Runs on the current stream, as matmuls share one workspace.
void Dequantiser::measure_gains(int64_t layer, const Projection& projection) {
  MatmulWeights& result = current_[projection.before_mixing][projection.site];
  if (!result.a.defined()) return;
  const MatmulWeights& scratch = scratch_[setup_.architecture.kind_of(layer)][projection.site].wide;
  result.norms = scratch.norms;
  result.gains = scratch.gains;
  const Tensor merged = merged_.narrow(0, 0, result.weight.numel()).view(result.weight.sizes());
  ops::matmul(result.b, result.a, merged, result.weight);
  for (const ops::LoraModule& module : lora_[layer - setup_.layers.first][projection.site].modules) {
    const ops::RowRange rows{module.first_out, module.out()};
    ops::measure_gains(rows(merged), module.magnitudes, rows(result.norms), rows(result.gains));
  }
}

}  // namespace finetune
