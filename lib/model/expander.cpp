#include "model/expander.h"

namespace finetune {

using ops::Direction;

Expander::Expander(const ModelSetup& setup, BaseWeights& base, const std::vector<ByProjection<LoraGroup>>& lora,
                   int64_t spare, ops::Arena& arena)
    : setup_(setup), base_(base), lora_(lora), stream_(arena.device()), fp8_scales_(lora.size(), {1, 1, 1, 1}) {
  for (const Projection projection : kProjections) {
    const int64_t in = setup.architecture.projections[projection].in;
    const int64_t out = setup.architecture.projections[projection].out;
    Expanded& room = room_[projection];
    if (setup.fp8) {
      room.weight = arena.take({out, in}, at::kFloat8_e4m3fn);
      room.transposed = arena.take({in, out}, at::kFloat8_e4m3fn);
      room.a = arena.take({spare, in}, setup.dtype);
      room.b = arena.take({out, spare}, setup.dtype);
    } else {
      const Tensor whole = arena.take({out + spare, in + spare}, setup.dtype);
      room.weight = whole.slice(0, 0, out).slice(1, 0, in);
      room.a = whole.slice(0, out).slice(1, 0, in);
      room.b = whole.slice(0, 0, out).slice(1, in);
    }
  }
}

// One scale a product is enough: E4M3 spans far more than the rows of a weight differ.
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
  if (started_ != step) start(step);
  stream_.join();

  const bool forward = direction == Direction::Forward;
  Step next{layer, half == Half::Tail ? Half::Attention : Half::Tail, direction};
  if (forward == (half == Half::Tail)) next.layer += forward ? 1 : -1;
  started_.reset();
  if (next.layer >= setup_.layers.first && next.layer < setup_.layers.end) start(next);
}

void Expander::start(const Step& step) {
  stream_.run([&] {
    const FrozenLayer& frozen = base_.layer(step.layer);
    base_.prefetch(step.layer + (step.direction == Direction::Forward ? 1 : -1));
    for (const Projection projection : kProjections) {
      if ((projection == kQkv) == (step.half == Half::Attention)) expand(step, frozen, projection);
    }
  });
  started_ = step;
}

void Expander::expand(const Step& step, const FrozenLayer& frozen, Projection projection) {
  const int64_t local = step.layer - setup_.layers.first;
  const Expanded& room = room_[projection];
  Expanded& result = expanded_[projection];
  result = {room.weight, room.transposed, fp8_scales_[local][projection]};

  const bool transposes = setup_.fp8 && step.direction == Direction::Backward;
  const std::vector<Module>& modules = setup_.architecture.projections[projection].modules;
  for (size_t i = 0; i < modules.size(); ++i) {
    const FrozenMatrix& matrix = frozen.matrices[projection][i];
    const ops::RowRange rows{modules[i].first_out, modules[i].out};
    if (!transposes || setup_.replays(step.layer)) matrix.expand(rows(room.weight), 1 / result.scale);
    if (transposes) matrix.expand(rows(room.transposed.t()), 1 / result.scale);
  }

  const LoraGroup& lora = lora_[local][projection];
  if (lora.modules.empty()) return;
  const int64_t ranks = ops::round_up(lora.ranks(), setup_.rank_multiple());
  result.a = room.a.narrow(0, 0, ranks);
  result.b = room.b.narrow(1, 0, ranks);
  ops::place_lora(lora.modules, result.a, result.b);
}

}  // namespace finetune
