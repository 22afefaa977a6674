#include "vision/vit_layer.h"

#include <cmath>

namespace finetune::vision {

void VitLayer::run(Pass& pass, const Shape& shape, const ops::Angles& angles, const Tensor& qkv_rows,
                   const Tensor& x) const {
  pass.for_chunks([&](RowRange patches) {
    const Tensor normed = pass.take(patches.count, shape.width);
    before_attention.apply(patches(x), normed);
    for (int64_t first = 0; const Linear& part : qkv) {
      part.apply(normed, RowRange{first, part.width()}.columns(patches(qkv_rows)));
      first += part.width();
    }
    if (!angles.cos.defined()) return;
    ops::rope(patches(qkv_rows), {patches(angles.cos), patches(angles.sin)}, 2 * shape.heads, shape.head_size,
              ops::Direction::Forward);
  });
  pass.for_chunks([&](RowRange patches) {
    attention_out.add(pass.attend(qkv_rows, patches, 1 / std::sqrt(shape.head_size)), patches(x));
    const Tensor normed = pass.take(patches.count, shape.width);
    const Tensor inner = pass.take(patches.count, shape.inner);
    before_mlp.apply(patches(x), normed);
    up.apply(normed, inner);
    gelu(inner, "tanh");
    down.add(inner, patches(x));
  });
}

}  // namespace finetune::vision
