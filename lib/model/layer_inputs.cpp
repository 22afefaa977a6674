#include "model/layer_inputs.h"

#include <cmath>

#include "ops/matmul.h"

namespace finetune {
namespace {

double projection_scale(const RankContext& rank) { return 1 / std::sqrt(rank.setup.architecture.hidden); }

// The norm's weight holds the 1 / sqrt(2).
void project_to_layers(const RankContext& rank, const Tensor& embedded, const Tensor& out) {
  ops::matmul(embedded, rank.base.layer_input_projection.t(), out, {}, projection_scale(rank));
}

}  // namespace

void compute_layer_inputs(const RankContext& rank, const MicroBatchInput& input, const Tensor& embedded) {
  const Tensor& inputs = input.shared.layer_inputs;
  project_to_layers(rank, embedded, inputs);
  ops::rms_norm(inputs, rank.base.layer_input_norm, inputs);
  ops::scale(input.looked_up, std::sqrt(static_cast<double>(rank.setup.architecture.layer_input_size) / 2));
  ops::add(input.looked_up, inputs);
}

void add_layer_inputs_gradient(const RankContext& rank, const MicroBatchInput& input, ops::RowRange rows,
                               const Tensor& embedded, const Tensor& gradient) {
  const ops::Arena::Scope scope(rank.scratch);
  const Tensor d_inputs = rows(input.shared.d_layer_inputs);
  const Tensor projected = rank.scratch.take(d_inputs.sizes(), rank.setup.dtype);
  project_to_layers(rank, embedded, projected);
  ops::rms_norm_backward(d_inputs, projected, rank.base.layer_input_norm, ops::Write::Replace, d_inputs);
  ops::matmul(d_inputs, rank.base.layer_input_projection, gradient, gradient, projection_scale(rank));
}

}  // namespace finetune
