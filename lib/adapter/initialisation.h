#pragma once

#include "adapter/peft.h"
#include "weights/weight_reader.h"

namespace finetune {

// Flat CPU buffers in the adapter's layout.
struct InitialAdapter {
  Tensor values;
  Tensor removed;  // what is taken out of the base, if the adapter's initialisation does that
};

// Those initialisations that depend on the base read it one weight at a time, and compute on `device`.
InitialAdapter initialise_adapter(const PeftAdapter& adapter, const WeightFiles& files, const ModelSetup& setup,
                                  at::Device device, uint64_t seed);

}  // namespace finetune
