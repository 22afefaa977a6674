#include "model/pass_input.h"

#include <ATen/ops/cos.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/tensor.h>

#include "ops/rows.h"

namespace finetune {
namespace {

ops::Angles place_angles(const Pass& pass, const Tensor& positions, const Rope& rope, ops::Arena& arena) {
  const ops::Angles angles{arena.take({pass.tokens(), rope.pairs()}, at::kFloat),
                           arena.take({pass.tokens(), rope.pairs()}, at::kFloat)};
  if (positions.is_meta()) return angles;
  const auto fill = [&](ops::RowRange tokens, const Rope::Speeds& speeds) {
    Tensor cos = tokens(angles.cos);
    Tensor sin = tokens(angles.sin);
    at::mul_out(sin, tokens(positions).unsqueeze(1),
                at::tensor(speeds.frequencies).to(sin.device(), /*non_blocking=*/true));
    at::cos_out(cos, sin).mul_(speeds.amplitude);
    sin.sin_().mul_(speeds.amplitude);
  };
  fill({0, pass.tokens()}, rope.usual);
  int64_t first = 0;
  for (const int64_t count : pass.lengths) {  // a row that is this long shares nothing, and so is one node
    const int64_t length = pass.positions[first + count - 1] + 1;
    if (length > rope.usual_length) fill({first, count}, rope.speeds(length));
    first += count;
  }
  return angles;
}

std::vector<int64_t> lengths_by_token(const Pass& pass) {
  std::vector<int64_t> lengths;
  for (const int64_t length : pass.lengths) lengths.insert(lengths.end(), length, length);
  return lengths;
}

}  // namespace

Tensor place_integers(std::span<const int64_t> values, ops::Arena& arena) {
  const Tensor target = arena.take({std::ssize(values)}, at::kLong);
  if (!target.is_meta()) ops::copy(ops::upload(values, arena.device()), target);
  return target;
}

PassInput::PassInput(const Pass& pass, const ModelSetup& setup, ops::Arena& arena)
    : input_ids(place_integers(pass.input_ids, arena)),
      positions(place_integers(pass.positions, arena)),
      row_lengths(setup.noise_alpha > 0 ? place_integers(lengths_by_token(pass), arena) : Tensor()),
      dropout_keys(place_integers(pass.dropout_keys, arena)),
      label_tokens(place_integers(pass.label_tokens, arena)),
      labels(place_integers(pass.labels, arena)),
      label_dropout_keys(arena.take(labels.sizes(), at::kLong)),
      label_counts(pass.label_counts.empty() ? Tensor() : place_integers(pass.label_counts, arena)),
      branches(!pass.parents.empty()),
      attention(setup.attention, {pass.lengths, pass.parents}, setup.pass_tokens, arena.device()) {
  ops::gather_rows(dropout_keys, label_tokens, label_dropout_keys);
  if (const Architecture& model = setup.architecture; model.query_gain != 0) {
    query_scales = arena.take({pass.tokens()}, at::kFloat);
    if (!query_scales.is_meta())
      query_scales.copy_(positions.div(model.query_period, "floor")).log1p_().mul_(model.query_gain).add_(1);
  }
  for (const Rope& rope : setup.architecture.ropes) angles.push_back(place_angles(pass, positions, rope, arena));
}

}  // namespace finetune
