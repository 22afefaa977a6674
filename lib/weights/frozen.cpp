#include "weights/frozen.h"

#include <ATen/ops/empty.h>

#include "ops/matmul.h"
#include "ops/rows.h"

namespace finetune {
namespace {

FrozenMatrix::Form take_form(ops::Arena& arena, const std::optional<QuantizationConfig>& quantization,
                             at::ScalarType dtype, int64_t out, int64_t in) {
  if (!quantization) return arena.take({out, in}, dtype);
  if (quantization->bits == 8) return ops::EightBit::take(arena, out, in);
  const auto& codebook = quantization->quant_type == QuantType::Nf4 ? ops::nf4_codebook() : ops::fp4_codebook();
  return ops::FourBit::take(arena, out * in, codebook, quantization->double_quant);
}

ByProjection<std::vector<FrozenMatrix>> lay_out(ops::Arena& arena, const ModelSetup& setup, int64_t layer) {
  ByProjection<std::vector<FrozenMatrix>> matrices;
  for (const ModulePlace& place : setup.architecture.places({layer, layer + 1})) {
    matrices[place.projection].emplace_back(arena, setup.quantization_of(place), setup.dtype, place.out, place.in);
  }
  return matrices;
}

}  // namespace

FrozenMatrix::FrozenMatrix(ops::Arena& arena, const std::optional<QuantizationConfig>& quantization,
                           at::ScalarType dtype, int64_t out, int64_t in)
    : shape_{out, in},
      device_(arena.device()),
      bytes_{arena.peak(), 0},
      form_(take_form(arena, quantization, dtype, out, in)) {
  bytes_.count = arena.peak() - bytes_.first;
}

FrozenMatrix FrozenMatrix::alone(at::Device device, const std::optional<QuantizationConfig>& quantization,
                                 at::ScalarType dtype, int64_t out, int64_t in) {
  ops::Arena measure;
  take_form(measure, quantization, dtype, out, in);
  ops::Arena arena(device, measure.peak());
  return {arena, quantization, dtype, out, in};
}

void FrozenMatrix::assign(const Tensor& weight) const {
  if (const auto* four = std::get_if<ops::FourBit>(&form_)) return ops::quantize(weight, *four);
  if (const auto* eight = std::get_if<ops::EightBit>(&form_)) return ops::quantize(weight, *eight);
  ops::copy(weight, std::get<Tensor>(form_));
}

void FrozenMatrix::expand(const Tensor& out, double factor) const {
  if (const auto* four = std::get_if<ops::FourBit>(&form_)) return ops::expand(*four, out, factor);
  if (const auto* eight = std::get_if<ops::EightBit>(&form_)) return ops::expand(*eight, out);
  ops::copy(std::get<Tensor>(form_), out);
}

Tensor FrozenMatrix::expanded() const {
  Tensor out = at::empty(shape_, device_);
  expand(out);
  return out;
}

void FrozenMatrix::multiply(const Tensor& x, const Tensor& y) const {
  if (const auto* four = std::get_if<ops::FourBit>(&form_)) return ops::multiply(x, *four, y);
  ops::matmul(x, std::get<Tensor>(form_).t(), y);
}

int64_t FrozenLayer::size(const ModelSetup& setup, int64_t layer) {
  ops::Arena measure;
  lay_out(measure, setup, layer);
  return ops::round_up(measure.peak(), ops::Arena::kAlignment * setup.shards);
}

FrozenLayer::FrozenLayer(const Tensor& storage, const ModelSetup& setup, int64_t layer) : bytes(storage) {
  ops::Arena arena(storage);
  matrices = lay_out(arena, setup, layer);
}

}  // namespace finetune
