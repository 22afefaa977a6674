#pragma once

#include "base/json.h"
#include "weights/frozen.h"
#include "weights/weight_files.h"

// Weights as bitsandbytes stores them. `module` is a path among the files' tensors, without ".weight".
namespace finetune::bnb {

bool is_quantised(const WeightFiles& files, const std::string& module);
// Whether the tensor holds a quantised weight's scales or settings.
bool is_side_tensor(const std::string& name);

// Of a quantised weight: [out, in].
std::vector<int64_t> shape_of(const WeightFiles& files, const std::string& module);

// The stored tensors, each beside the part of `matrix` that it fills. A misfit is an InputError.
std::vector<std::pair<Tensor, Tensor>> stored_parts(const WeightFiles& files, const std::string& module,
                                                    const FrozenMatrix& matrix);

// For writing a quantised matrix. `dtype` is what Transformers is to compute in.
NamedTensors tensors_of(const std::string& module, const FrozenMatrix& matrix, const std::string& dtype);
// config.json's quantization_config for those, with the modules that stay plain.
OrderedJson config_of(const QuantizationConfig& quantization, const std::string& dtype,
                      const std::vector<std::string>& plain_modules);

}  // namespace finetune::bnb
