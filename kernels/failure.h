#pragma once

#include <stdexcept>

namespace finetune::kernels {

// CUDA refused a launch. The cause may be an earlier fault, which leaves the context unusable.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace finetune::kernels
