#pragma once

#include "vision/network.h"
#include "vision/vit_layer.h"

namespace finetune::vision {

// SigLIP's encoder, for square views of one size. Gemma 3 and Idefics3 add their own projections.
class Siglip : public Network {
 public:
  const Shape& shape() const override { return shape_; }
  bool takes(const PatchGrid& grid) const override { return grid.rows == side_ && grid.columns == side_; }

 protected:
  // `usual` has the width, the heads and the patch for a vision_config that leaves them out.
  Siglip(Reader& reader, const std::string& path, const Shape& usual);

  // The residual stream, before `final_norm_`.
  Tensor encode(Pass& pass) const;

  Shape shape_;
  int64_t side_;  // in patches
  LayerNorm final_norm_;

 private:
  Linear patches_;
  Tensor positions_;
  std::vector<VitLayer> layers_;
};

}  // namespace finetune::vision
