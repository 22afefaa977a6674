#include <cmath>

#include "vision/network.h"
#include "vision/vit_layer.h"

namespace finetune::vision {
namespace {

constexpr double kQwenEps = 1e-6;

// A norm, and an MLP on each token's patches, joined. The norm's width says whether it sees a patch or a token.
struct Merger {
  LayerNorm norm;
  Linear up;
  Linear down;

  void run(Pass& pass, const Tensor& x, const Tensor& out) const {
    pass.for_chunks([&](RowRange patches) {
      const RowRange tokens = pass.tokens_of(patches);
      const Tensor joined = pass.take(tokens.count, up.width());
      const Tensor inner = pass.take(tokens.count, up.width());
      norm.apply(patches(x).view({-1, norm.weight.size(0)}), joined.view({-1, norm.weight.size(0)}));
      up.apply(joined, inner);
      gelu(inner, "none");
      down.apply(inner, tokens(out));
    });
  }
};

// Qwen3-VL's and Qwen3.5's tower, for views of any size.
class Qwen final : public Network {
 public:
  Qwen(Reader& reader, int64_t deep_layers) {
    const Fields config = reader.file().object("vision_config");
    read_settings(config, reader.decoder_width());
    if (deep_layers > 0) read_deep_indices(config);

    const int64_t width = shape_.width;
    // The processor repeats a picture along the kernel's time.
    const int64_t frames = config.count("temporal_patch_size", 2, kMostCount);
    const Tensor kernel =
        reader.stored("visual.patch_embed.proj.weight", {width, 3, frames, shape_.patch, shape_.patch});
    patches_ = {reader.hold_matrix(kernel.sum(2, /*keepdim=*/false, at::kFloat).permute({0, 2, 3, 1})),
                reader.floats("visual.patch_embed.proj.bias", width)};
    const int64_t rows = config.count("num_position_embeddings", 2304);
    positions_ = reader.hold_matrix(reader.stored("visual.pos_embed.weight", {rows, width}));
    for (int64_t index = 0; index < shape_.depth; ++index) {
      const std::string layer = fmt::format("visual.blocks.{}.", index);
      layers_.push_back({reader.layer_norm(layer + "norm1", width, kQwenEps),
                         {reader.linear(layer + "attn.qkv", 3 * width, width)},
                         reader.linear(layer + "attn.proj", width, width),
                         reader.layer_norm(layer + "norm2", width, kQwenEps),
                         reader.linear(layer + "mlp.linear_fc1", shape_.inner, width),
                         reader.linear(layer + "mlp.linear_fc2", width, shape_.inner)});
    }
    const int64_t joined = shape_.token_patches() * width;
    const auto add_merger = [&](const std::string& path, int64_t normed) {
      mergers_.push_back({reader.layer_norm(path + ".norm", normed, kQwenEps),
                          reader.linear(path + ".linear_fc1", joined, joined),
                          reader.linear(path + ".linear_fc2", reader.decoder_width(), joined)});
    };
    add_merger("visual.merger", width);
    for (int64_t index = 0; index < deep_layers; ++index)
      add_merger(fmt::format("visual.deepstack_merger_list.{}", index), joined);
  }

  const Shape& shape() const override { return shape_; }
  bool takes(const PatchGrid& /*grid*/) const override { return true; }

  void run(Pass& pass, const Tensor& features) const override {
    const Tensor x = pass.embed_patches(patches_);
    add_positions(pass, x);
    const ops::Angles angles = pass.angles(theta_, &Pass::Patch::row, &Pass::Patch::column);
    const Tensor qkv = pass.take(x.size(0), 3 * shape_.width);
    const std::vector<Tensor> groups = features.chunk(std::ssize(mergers_), 1);
    for (size_t deep = 0; const VitLayer& layer : layers_) {
      layer.run(pass, shape_, angles, qkv, x);
      if (deep == deep_indices_.size() || &layer != &layers_[deep_indices_[deep]]) continue;
      ++deep;
      mergers_[deep].run(pass, x, groups[deep]);
    }
    mergers_[0].run(pass, x, groups[0]);
  }

 private:
  void read_settings(const Fields& config, int64_t decoder_width) {
    require(config, "hidden_act", "gelu_pytorch_tanh");
    require(config, "in_channels", 3);
    if (config.count("out_hidden_size", 3584) != decoder_width)
      config.fail("out_hidden_size", "must be the decoder's hidden_size");
    shape_ = {.width = config.count("hidden_size", 1152, kMostWidth),
              .inner = config.count("intermediate_size", 4304, kMostWidth),
              .depth = config.count("depth", 27, kMostCount),
              .heads = config.count("num_attention_heads", config.count("num_heads", 16), kMostCount),
              .patch = config.count("patch_size", 16, kMostCount),
              .merge = config.count("spatial_merge_size", 2, kMostCount)};
    shape_.head_size = divide_into_heads(config, shape_);
    theta_ = read_rope_theta(config, shape_, 1e4);
  }

  void read_deep_indices(const Fields& config) {
    const char* key = "deepstack_visual_indexes";
    deep_indices_ = config.get<std::vector<int64_t>>(key, {{8, 16, 24}});
    if (std::ranges::adjacent_find(deep_indices_, std::greater_equal()) != deep_indices_.end() ||
        deep_indices_.front() < 0 || deep_indices_.back() >= shape_.depth)
      refuse(config, key, "does not list the tower's layers in ascending order");
  }

  // The square table is sampled bilinearly, with its corners on the view's corners.
  void add_positions(Pass& pass, const Tensor& x) const {
    const auto side = static_cast<int64_t>(std::sqrt(positions_.size(0)));
    const auto neighbour = [&](int64_t index, int64_t count, bool after) {
      const int64_t steps = std::max<int64_t>(count - 1, 1);
      const float past = static_cast<float>(index * (side - 1) % steps) / static_cast<float>(steps);
      return Pass::TableRow(std::min((index * (side - 1) / steps) + (after ? 1 : 0), side - 1),
                            after ? past : 1 - past);
    };
    for (int corner = 0; corner < 4; ++corner) {
      const auto row_of = [&](Pass::Patch patch) {
        const auto [row, row_weight] = neighbour(patch.row, pass.grid().rows, corner / 2 == 1);
        const auto [column, column_weight] = neighbour(patch.column, pass.grid().columns, corner % 2 == 1);
        return Pass::TableRow((row * side) + column, row_weight * column_weight);
      };
      pass.add_positions(positions_, row_of, x);
    }
  }

  Shape shape_;
  double theta_ = 0;
  std::vector<int64_t> deep_indices_;
  Linear patches_;
  Tensor positions_;
  std::vector<VitLayer> layers_;
  std::vector<Merger> mergers_;  // the last layer's, and then those of `deep_indices_`
};

}  // namespace

std::unique_ptr<Network> read_qwen(Reader& reader, int64_t deep_layers) {
  return std::make_unique<Qwen>(reader, deep_layers);
}

}  // namespace finetune::vision
