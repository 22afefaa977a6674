#include "model/expander.h"

#include "ops/matmul.h"
#include "ops/rows.h"

namespace finetune {

using ops::Direction;

namespace {

bool belongs_to(Projection projection, Expander::Half half) {
  return (projection == kQkv) == (half == Expander::Half::Attention);
}

}  // namespace

Expander::Expander(const ModelSetup& setup, BaseWeights& base, const std::vector<ByProjection<LoraGroup>>& lora,
                   int64_t spare, bool dora, ops::Arena& arena)
    : setup_(setup), base_(base), lora_(lora), stream_(arena.device()), fp8_scales_(lora.size(), {1, 1, 1, 1}) {
  int64_t largest = 0;
  for (const Projection projection : kProjections) {
    const int64_t in = setup.architecture.projections[projection].in;
    const int64_t out = setup.architecture.projections[projection].out;
    Expanded& room = room_[projection];
    const Tensor whole = arena.take({out + spare, in + spare}, setup.dtype);
    room.weight = whole.slice(0, 0, out).slice(1, 0, in);
    room.a = whole.slice(0, out).slice(1, 0, in);
    room.b = whole.slice(0, 0, out).slice(1, in);
    if (setup.fp8) {
      ops::Arena bytes(whole.view(-1).view(at::kByte));
      fp8_room_[projection] = {bytes.take({out, in}, at::kFloat8_e4m3fn), bytes.take({in, out}, at::kFloat8_e4m3fn), 1,
                               arena.take({spare, in}, setup.dtype), arena.take({out, spare}, setup.dtype)};
    }
    if (!dora) continue;
    room.norms = arena.take({out}, at::kFloat);
    room.gains = arena.take({out}, at::kFloat);
    largest = std::max(largest, out * in);
  }
  if (dora) merged_ = arena.take({largest}, setup.dtype);
}

// One scale a matmul is enough: E4M3 spans far more than the rows of a weight differ.
void Expander::measure_fp8_scales() {
  for (int64_t layer = setup_.layers.first; setup_.fp8 && layer < setup_.layers.end; ++layer) {
    const FrozenLayer& frozen = base_.layer(layer);
    for (const Projection projection : kProjections) {
      double largest = 1e-20;
      for (const FrozenMatrix& matrix : frozen.matrices[projection])
        largest = std::max(largest, matrix.magnitude_bound());
      fp8_scales_[layer - setup_.layers.first][projection] = largest / kernels::kLargestFp8;
    }
  }
}

void Expander::advance(int64_t layer, Half half, Direction direction) {
  const Step step{layer, half, direction};
  if (form_ == Form::Frozen) return expand(step);
  if (started_ != step) start(step);
  stream_.join();
  for (const Projection projection : kProjections) {
    if (merged_.defined() && belongs_to(projection, half)) measure_gains(layer, projection);
  }

  const bool forward = direction == Direction::Forward;
  Step next{layer, half == Half::PostAttention ? Half::Attention : Half::PostAttention, direction};
  if (forward == (half == Half::PostAttention)) next.layer += forward ? 1 : -1;
  started_.reset();
  if (next.layer >= setup_.layers.first && next.layer < setup_.layers.end) start(next);
}

void Expander::start(const Step& step) {
  stream_.run([&] { expand(step); });
  started_ = step;
}

void Expander::expand(const Step& step) {
  const FrozenLayer& frozen = base_.layer(step.layer);
  base_.prefetch(step.layer + (step.direction == Direction::Forward ? 1 : -1));
  for (const Projection projection : kProjections) {
    if (belongs_to(projection, step.half)) expand(step, frozen, projection);
  }
}

void Expander::expand(const Step& step, const FrozenLayer& frozen, Projection projection) {
  const int64_t local = step.layer - setup_.layers.first;
  const bool fp8 = form_ == Form::Fp8;
  const Expanded& room = (fp8 ? fp8_room_ : room_)[projection];
  Expanded& result = expanded_[projection];
  result = {room.weight, room.transposed, fp8 ? fp8_scales_[local][projection] : 1};

  const bool transposes = fp8 && step.direction == Direction::Backward;
  const std::vector<Module>& modules = setup_.architecture.projections[projection].modules;
  if (form_ == Form::Frozen) result.frozen = &frozen.matrices[projection];
  for (size_t i = 0; i < modules.size() && form_ != Form::Frozen; ++i) {
    const FrozenMatrix& matrix = frozen.matrices[projection][i];
    const ops::RowRange rows{modules[i].first_out, modules[i].out};
    if (!transposes || setup_.replays(step.layer)) matrix.expand(rows(room.weight), 1 / result.scale);
    if (transposes) matrix.expand(rows(room.transposed.t()), 1 / result.scale);
  }

  const LoraGroup& lora = lora_[local][projection];
  if (lora.modules.empty()) return;
  if (form_ == Form::Frozen && setup_.target == at::kCPU) {  // placing it would take longer than multiplying by it
    result.lora = &lora;
    result.a = lora.a;
    return;
  }
  const int64_t lora_ranks = ops::round_up(lora.lora_ranks(), setup_.lora_rank_multiple());
  result.a = room.a.narrow(0, 0, lora_ranks);
  result.b = room.b.narrow(1, 0, lora_ranks);
  ops::place_lora(lora.modules, result.a, result.b);
}

// On the current stream, as matmuls share one workspace.
void Expander::measure_gains(int64_t layer, Projection projection) {
  Expanded& result = expanded_[projection];
  if (!result.a.defined()) return;
  result.norms = room_[projection].norms;
  result.gains = room_[projection].gains;
  const Tensor merged = merged_.narrow(0, 0, result.weight.numel()).view(result.weight.sizes());
  ops::matmul(result.b, result.a, merged, result.weight);
  for (const ops::LoraModule& module : lora_[layer - setup_.layers.first][projection].modules) {
    const ops::RowRange rows{module.first_out, module.out()};
    ops::measure_gains(rows(merged), module.magnitudes, rows(result.norms), rows(result.gains));
  }
}

}  // namespace finetune
