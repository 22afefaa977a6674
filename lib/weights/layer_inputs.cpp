#include "weights/layer_inputs.h"

#include "weights/packed_files.h"

namespace finetune {

RowReader read_layer_inputs(const WeightFiles& files, const Architecture& model) {
  const std::string module = model.layer_input_table_path();
  const std::vector<int64_t> shape = {model.layer_input_vocabulary, model.depth() * model.layer_input_size};
  const std::optional<StoredPacked> stored = find_packed(files, model, module);
  if (stored && shape == std::vector{stored->rows, stored->columns})
    return
        [table = stored->read()](int64_t token, const Tensor& row) { ops::dequantise(table, row.unsqueeze(0), token); };
  return
      [table = files.floats(module + ".weight", shape)](int64_t token, const Tensor& row) { row.copy_(table[token]); };
}

}  // namespace finetune
