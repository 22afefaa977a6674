#pragma once

#include "vision/pass.h"

namespace finetune::vision {

// A vision transformer's usual layer, with LayerNorms, biases and GELU in its tanh form.
struct VitLayer {
  LayerNorm before_attention;
  std::vector<Linear> qkv;  // their results lie side by side
  Linear attention_out;
  LayerNorm before_mlp;
  Linear up;
  Linear down;

  // Updates the residual stream. `qkv_rows` is scratch for all patches, and `angles` may be empty.
  void run(Pass& pass, const Shape& shape, const ops::Angles& angles, const Tensor& qkv_rows, const Tensor& x) const;
};

}  // namespace finetune::vision
