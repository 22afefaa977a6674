#pragma once

#include "model/block.h"

// Each layer's own input, of size P, for all L layers side by side. With e the scaled embedding:
//
//   inputs = (rms_norm(e W' / sqrt(C)) + sqrt(P) table[id]) / sqrt(2)      [T, L P], with a norm for each layer
//
// The table has billions of entries, and stays in its file: the host looks up the micro-batch's rows. W is frozen and
// never quantised.
namespace finetune {

void compute_layer_inputs(const RankContext& rank, const MicroBatchInput& input, const Tensor& embedded);
// Adds what comes back through the inputs to the embedding's gradient, for those tokens. `embedded` has only their
// rows.
void add_layer_inputs_gradient(const RankContext& rank, const MicroBatchInput& input, ops::RowRange rows,
                               const Tensor& embedded, const Tensor& gradient);

}  // namespace finetune
