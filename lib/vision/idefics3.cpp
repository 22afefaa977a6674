#include "vision/siglip.h"

namespace finetune::vision {
namespace {

// SigLIP, and one matmul on each token's patches, joined.
class Idefics3 final : public Siglip {
 public:
  explicit Idefics3(Reader& reader) : Siglip(reader, "vision_model.", {.width = 1152, .heads = 16, .patch = 32}) {
    shape_.merge = reader.file().count("scale_factor", 2, kMostCount);
    if (side_ % shape_.merge != 0) reader.file().fail("scale_factor", "must divide the patches along a tile's side");
    projection_ = reader.linear("connector.modality_projection.proj", reader.decoder_width(),
                                shape_.token_patches() * shape_.width, /*has_bias=*/false);
  }

  void run(Pass& pass, const Tensor& features) const override {
    const Tensor x = encode(pass);
    pass.for_chunks([&](RowRange patches) {
      const RowRange tokens = pass.tokens_of(patches);
      const Tensor normed = pass.take(patches.count, shape_.width);
      final_norm_.apply(patches(x), normed);
      projection_.apply(normed.view({tokens.count, -1}), tokens(features));
    });
  }

 private:
  Linear projection_;
};

}  // namespace

std::unique_ptr<Network> read_idefics3(Reader& reader) { return std::make_unique<Idefics3>(reader); }

}  // namespace finetune::vision
