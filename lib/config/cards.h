#pragma once

#include <cstdint>
#include <string>

namespace finetune {

// A model of GPU, for planning where there is none.
struct Card {
  std::string name;
  int compute_capability;  // as in Hardware
  int64_t memory;          // bytes, as nvidia-smi gives them
};

// By a name such as h100, "RTX 4090" or A100-40GB. An unknown one is a ConfigError that lists the known.
Card find_card(const std::string& name);

}  // namespace finetune
