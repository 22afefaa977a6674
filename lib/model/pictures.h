#pragma once

#include "model/micro_batch.h"

namespace finetune {

// Replaces the embeddings of the pictures' tokens by their features, which are neither scaled nor noised. Also fills
// the input's `deep_features`: what the tower adds after the first layers, with zeros for text.
void place_pictures(const ModelSetup& setup, const MicroBatchInput& input, const Tensor& embedded, ops::Arena& scratch);
void add_deep_features(const ModelSetup& setup, const MicroBatchInput& input, int64_t layer, const Tensor& hidden);

// The embedding gets no gradient from a picture's tokens. `gradient` has only those rows.
void clear_picture_rows(const MicroBatchInput& input, ops::RowRange rows, const Tensor& gradient);

}  // namespace finetune
