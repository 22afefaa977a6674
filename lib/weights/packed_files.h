#pragma once

#include <functional>

#include "ops/packed.h"
#include "weights/weight_files.h"

// Finds a packed matrix among a model's tensors, whichever tool wrote them. Codes and scales are only ever rearranged.
namespace finetune {

struct StoredPacked {
  kernels::PackedFormat format;
  int64_t rows;
  int64_t columns;
  std::function<ops::Packed()> read;  // on the CPU: views of the files where their layout serves, and else copies
};

// Empty for a plain weight. Tensors that disagree with one another are an InputError. `module` is a path without
// ".weight".
std::optional<StoredPacked> find_packed(const WeightFiles& files, const Architecture& model, const std::string& module);
// The same for a layer's module, which must also have the model's shape.
std::optional<StoredPacked> find_packed(const WeightFiles& files, const Architecture& model, const ModulePlace& place);

// Fills in StoredPacking::modules. Without files, assumes that every module that can be packed is.
void list_packed_modules(const WeightFiles* files, Architecture& model);

// The name that a tensor would have in a model that was not packed. Empty for scales, zeros and the like.
std::optional<std::string> unpacked_name(const WeightFiles& files, const std::string& name);

}  // namespace finetune
