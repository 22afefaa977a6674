#pragma once

#include "adapter/peft.h"
#include "weights/weight_reader.h"

namespace finetune {

// Flat CPU buffers in the adapter's layout.
struct InitialAdapter {
  Tensor values;
  Tensor removed;  // what is taken out of the base, under PiSSA and LoftQ
};

// PiSSA, LoftQ and DoRA read the base one weight at a time, and compute on `device`.
InitialAdapter initialise_adapter(const PeftAdapter& adapter, const WeightFiles& files, const ModelSetup& setup,
                                  at::Device device, uint64_t seed);

}  // namespace finetune
