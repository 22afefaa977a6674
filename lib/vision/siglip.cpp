#include "vision/siglip.h"

namespace finetune::vision {

Siglip::Siglip(Reader& reader, const std::string& path, const Shape& usual) {
  const Fields config = reader.file().object("vision_config");
  require(config, "hidden_act", "gelu_pytorch_tanh");
  require(config, "num_channels", 3);
  shape_ = {.width = config.count("hidden_size", usual.width, kMostWidth),
            .inner = config.count("intermediate_size", 3072, kMostWidth),
            .depth = config.count("num_hidden_layers", 12, kMostCount),
            .heads = config.count("num_attention_heads", usual.heads, kMostCount),
            .patch = config.count("patch_size", usual.patch, kMostCount)};
  shape_.head_size = divide_into_heads(config, shape_);
  const int64_t pixels = config.count("image_size", 224, kMostWidth);
  if (pixels % shape_.patch != 0) refuse(config, "image_size", "is no multiple of patch_size");
  side_ = pixels / shape_.patch;

  const int64_t width = shape_.width;
  const double eps = config.positive("layer_norm_eps", 1e-6);
  const std::string embedding = path + "embeddings.patch_embedding";
  const Tensor kernel = reader.stored(embedding + ".weight", {width, 3, shape_.patch, shape_.patch});
  patches_ = {reader.hold_matrix(kernel.permute({0, 2, 3, 1})), reader.floats(embedding + ".bias", width)};
  positions_ = reader.hold_matrix(reader.stored(path + "embeddings.position_embedding.weight", {side_ * side_, width}));
  for (int64_t index = 0; index < shape_.depth; ++index) {
    const std::string layer = fmt::format("{}encoder.layers.{}.", path, index);
    const auto square = [&](const char* name) { return reader.linear(layer + "self_attn." + name, width, width); };
    layers_.push_back({reader.layer_norm(layer + "layer_norm1", width, eps),
                       {square("q_proj"), square("k_proj"), square("v_proj")},
                       square("out_proj"),
                       reader.layer_norm(layer + "layer_norm2", width, eps),
                       reader.linear(layer + "mlp.fc1", shape_.inner, width),
                       reader.linear(layer + "mlp.fc2", width, shape_.inner)});
  }
  final_norm_ = reader.layer_norm(path + "post_layernorm", width, eps);
}

Tensor Siglip::encode(Pass& pass) const {
  Tensor x = pass.embed_patches(patches_);
  pass.add_positions(
      positions_, [&](Pass::Patch patch) { return Pass::TableRow((patch.row * side_) + patch.column, 1); }, x);
  const Tensor qkv = pass.take(x.size(0), 3 * shape_.width);
  for (const VitLayer& layer : layers_) layer.run(pass, shape_, {}, qkv, x);
  return x;
}

}  // namespace finetune::vision
