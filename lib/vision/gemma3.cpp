#include <cmath>

#include "vision/siglip.h"

namespace finetune::vision {
namespace {

// Transformers 5 has no `vision_model` in the path.
std::string path_of_gemma3(const Reader& reader) {
  return reader.has("vision_tower.post_layernorm.weight") ? "vision_tower." : "vision_tower.vision_model.";
}

// SigLIP, the mean of each token's patches, a norm and one matmul.
class Gemma3 final : public Siglip {
 public:
  explicit Gemma3(Reader& reader) : Siglip(reader, path_of_gemma3(reader), {.width = 768, .heads = 12, .patch = 16}) {
    const int64_t tokens = reader.file().count("mm_tokens_per_image", 256);
    const auto across = static_cast<int64_t>(std::sqrt(tokens));
    if (across * across != tokens || side_ % across != 0)
      refuse(reader.file(), "mm_tokens_per_image", "does not divide the patches into equal squares");
    shape_.merge = side_ / across;

    const int64_t width = shape_.width;
    const Tensor weight = reader.stored("multi_modal_projector.mm_soft_emb_norm.weight", {width});
    norm_ = {reader.hold_floats(weight.to(at::kFloat).add(1)), width, final_norm_.eps};
    projection_ = {reader.hold_matrix(
        reader.stored("multi_modal_projector.mm_input_projection_weight", {width, reader.decoder_width()}).t())};
  }

  void run(Pass& pass, const Tensor& features) const override {
    const Tensor x = encode(pass);
    pass.for_chunks([&](RowRange patches) {
      final_norm_.apply(patches(x), patches(x));
      const Tensor pooled = pass.pool(patches(x));
      ops::rms_norm(pooled, norm_, pooled);
      projection_.apply(pass.narrowed(pooled), pass.tokens_of(patches)(features));
    });
  }

 private:
  ops::Norm norm_;
  Linear projection_;
};

}  // namespace

std::unique_ptr<Network> read_gemma3(Reader& reader) { return std::make_unique<Gemma3>(reader); }

}  // namespace finetune::vision
