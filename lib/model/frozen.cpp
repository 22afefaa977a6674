#include "model/frozen.h"

#include "ops/rows.h"

namespace finetune {
namespace {

ByProjection<std::vector<FrozenMatrix>> lay_out(ops::Arena& arena, const ModelSetup& setup) {
  ByProjection<std::vector<FrozenMatrix>> matrices;
  for (const Projection projection : kProjections) {
    const ProjectionShape& shape = setup.architecture.projections[projection];
    for (const Module& module : shape.modules) matrices[projection].emplace_back(arena, setup, module.out, shape.in);
  }
  return matrices;
}

}  // namespace

FrozenMatrix::FrozenMatrix(ops::Arena& arena, const ModelSetup& setup, int64_t out, int64_t in)
    : bytes_{arena.peak(), 0} {
  if (const auto& quantization = setup.quantization) {
    const auto& codebook = quantization->quant_type == QuantType::Nf4 ? ops::nf4_codebook() : ops::fp4_codebook();
    four_bit_ = ops::FourBit::take(arena, out * in, codebook, quantization->double_quant);
  } else {
    dense_ = arena.take({out, in}, setup.dtype);
  }
  bytes_.count = arena.peak() - bytes_.first;
}

void FrozenMatrix::assign(const Tensor& weight) const {
  if (dense_.defined()) {
    ops::copy(weight, dense_);
  } else {
    ops::quantize(weight, four_bit_);
  }
}

void FrozenMatrix::expand(const Tensor& out, double factor) const {
  if (dense_.defined()) {
    ops::copy(dense_, out);
  } else {
    ops::expand(four_bit_, out, factor);
  }
}

int64_t FrozenLayer::size(const ModelSetup& setup) {
  ops::Arena measure;
  lay_out(measure, setup);
  return ops::round_up(measure.peak(), ops::Arena::kAlignment * setup.shards);
}

FrozenLayer::FrozenLayer(const Tensor& storage, const ModelSetup& setup) : bytes(storage) {
  ops::Arena arena(storage);
  matrices = lay_out(arena, setup);
}

}  // namespace finetune
