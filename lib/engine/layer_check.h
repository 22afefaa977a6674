#pragma once

#include <string>
#include <vector>

#include "model/model.h"

namespace finetune {

struct LayerCheck {
  bool times;      // false: every choice is the default one, unless that is faulty
  bool generates;  // so decoding is checked too
};

struct LayerVerdict {
  bool conclusive = true;            // false if the model's own numbers are not finite
  std::vector<std::string> faults;   // of ops that nothing can stand in for
  std::vector<std::string> dropped;  // faulty candidates, which will not be used
};

// Checks and tunes each kind of layer of a prepared model on its GPU. The choices are left in the process's
// MatmulAlgorithms and fused::Choices, and in the model's Decoding. Under fsdp all ranks call this together.
LayerVerdict try_layer(Model& model, const LayerCheck& check);

}  // namespace finetune
