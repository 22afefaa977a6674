#pragma once

#include <functional>

#include "weights/weight_files.h"

namespace finetune {

// Fills `row`, on the CPU, with a token's row of a table.
using RowReader = std::function<void(int64_t token, const Tensor& row)>;

// The table of the layers' own inputs is as large as the model, and so stays in the files, packed or not.
RowReader read_layer_inputs(const WeightFiles& files, const Architecture& model);

}  // namespace finetune
