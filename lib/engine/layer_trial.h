#pragma once

#include "model/model.h"

namespace finetune {

// Runs one layer of a prepared model, and the head if this rank has it, on made-up tokens: forward and backward,
// through the code and the memory of a real pass. Under fsdp all ranks make the same calls.
class LayerTrial {
 public:
  // Gives the layer a random adapter, since a new one's B is zero and would hide any fault behind it.
  explicit LayerTrial(Model& model);

  void run(int64_t tokens, bool trains);
  // Puts the adapter back, and clears its gradient.
  void finish();

 private:
  Model& model_;
  int64_t layer_;
  std::vector<std::pair<Tensor, Tensor>> saved_;  // a tensor of the adapter, and its copy on the host
};

}  // namespace finetune
