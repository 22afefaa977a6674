#include <ATen/ops/cat.h>
#include <ATen/ops/ones_like.h>

#include <cmath>

#include "vision/network.h"

namespace finetune::vision {
namespace {

struct ClippedLinear {
  using Bounds = std::optional<std::pair<float, float>>;

  Linear linear;
  Bounds input;
  Bounds output;

  static void clip(const Tensor& x, const Bounds& bounds) {
    if (!bounds) return;
    // LibTorch refuses a finite bound that the tensor's type cannot hold.
    const float most = x.scalar_type() == at::kHalf ? 65504 : 3e38F;
    const auto held = [&](float bound) { return std::isinf(bound) ? bound : std::clamp(bound, -most, most); };
    by_blocks(x, [&](RowRange rows) { rows(x).clamp_(held(bounds->first), held(bounds->second)); });
  }

  // Leaves `x` as it is.
  void apply(Pass& pass, const Tensor& x, const Tensor& out) const {
    const ops::Arena::Scope scope(pass.arena());
    const Tensor narrow = input || x.dtype() != linear.weight.dtype() ? pass.narrowed(x) : x;
    clip(narrow, input);
    linear.apply(narrow, out);
    clip(out, output);
  }
};

struct Gemma4Layer {
  ops::Norm before_attention;
  std::array<ClippedLinear, 3> qkv;
  ops::Norm head_norm;  // of q, k and v
  ClippedLinear attention_out;
  ops::Norm after_attention;
  ops::Norm before_mlp;
  std::array<ClippedLinear, 2> gate_up;
  ClippedLinear down;
  ops::Norm after_mlp;
};

// Layers like the decoder's, the mean of each token's patches, a norm and one matmul.
class Gemma4 final : public Network {
 public:
  explicit Gemma4(Reader& reader) {
    const Fields config = reader.file().object("vision_config");
    read_settings(config);
    const int64_t width = shape_.width;
    patches_ =
        reader.linear("vision_tower.patch_embedder.input_proj", width, shape_.patch_values(), /*has_bias=*/false);
    const Tensor tables = reader.stored("vision_tower.patch_embedder.position_embedding_table", {2, most_side_, width});
    positions_ = reader.hold_matrix(tables.flatten(0, 1));
    for (int64_t index = 0; index < shape_.depth; ++index)
      layers_.push_back(read_layer(reader, fmt::format("vision_tower.encoder.layers.{}.", index)));
    if (config.get<bool>("standardize", false)) {
      mean_ = reader.floats("vision_tower.std_bias", width);
      gains_ = reader.floats("vision_tower.std_scale", width);
    }
    final_norm_ = reader.weightless_norm(width, eps_);
    projection_ = reader.linear("embed_vision.embedding_projection", reader.decoder_width(), width, /*has_bias=*/false);
  }

  const Shape& shape() const override { return shape_; }
  bool takes(const PatchGrid& grid) const override { return std::max(grid.rows, grid.columns) <= most_side_; }

  void run(Pass& pass, const Tensor& features) const override {
    const Tensor x = pass.embed_patches(patches_, /*gain=*/2, /*offset=*/-1);
    pass.add_positions(
        positions_, [](Pass::Patch patch) { return Pass::TableRow(patch.column, 1); }, x);
    pass.add_positions(
        positions_, [&](Pass::Patch patch) { return Pass::TableRow(most_side_ + patch.row, 1); }, x);
    const ops::Angles angles = pass.angles(theta_, &Pass::Patch::column, &Pass::Patch::row);
    const Tensor qkv = pass.take(x.size(0), 3 * shape_.query_width());
    for (const Gemma4Layer& layer : layers_) run_layer(pass, layer, angles, qkv, x);
    pass.for_chunks([&](RowRange patches) {
      const Tensor pooled = pass.pool(patches(x));
      by_blocks(pooled, [&](RowRange rows) {
        rows(pooled).mul_(std::sqrt(shape_.width));
        if (mean_.defined()) rows(pooled).sub_(mean_).mul_(gains_);
      });
      ops::rms_norm(pooled, final_norm_, pooled);
      projection_.apply(pass.narrowed(pooled), pass.tokens_of(patches)(features));
    });
  }

 private:
  void read_settings(const Fields& config) {
    require(config, "hidden_activation", "gelu_pytorch_tanh");
    shape_ = {.width = config.count("hidden_size", 768, kMostWidth),
              .inner = config.count("intermediate_size", 3072, kMostWidth),
              .depth = config.count("num_hidden_layers", 16, kMostCount),
              .heads = config.count("num_attention_heads", 12, kMostCount),
              .head_size = config.count("head_dim", 64, kMostCount),
              .patch = config.count("patch_size", 16, kMostCount),
              .merge = config.count("pooling_kernel_size", 3, kMostCount)};
    if (config.count("num_key_value_heads", 12) != shape_.heads)
      refuse(config, "num_key_value_heads", "differs from num_attention_heads");
    theta_ = read_rope_theta(config, shape_, 100);
    eps_ = config.positive("rms_norm_eps", 1e-6);
    most_side_ = config.count("position_embedding_size", 10240);
    clips_ = config.get<bool>("use_clipped_linears", false);
  }

  // Each half of a head has its own RoPE. Swapping the two middle quarters of q's and k's heads makes that one RoPE,
  // and leaves the scores as they were.
  Tensor for_one_rope(const Tensor& by_head) const {
    return by_head.unflatten(0, {-1, 2, 2, shape_.head_size / 4}).transpose(1, 2).flatten(0, 3);
  }

  Gemma4Layer read_layer(Reader& reader, const std::string& path) const {
    const int64_t width = shape_.width;
    const int64_t queries = shape_.query_width();
    const auto norm = [&](const char* name) {
      return ops::Norm{reader.floats(path + name + ".weight", width), width, eps_};
    };
    const auto linear = [&](const char* name, int64_t out, int64_t in, bool rotated = false) {
      const std::string module = path + name;
      const auto bounds = [&](const char* side) -> ClippedLinear::Bounds {
        if (!clips_) return std::nullopt;
        return {{reader.number(module + side + "_min"), reader.number(module + side + "_max")}};
      };
      const Tensor weight = reader.stored_matrix(module + ".linear", out, in);
      return ClippedLinear{
          {reader.hold_matrix(rotated ? for_one_rope(weight) : weight)}, bounds(".input"), bounds(".output")};
    };
    const auto for_heads = [&](const char* name) {
      const Tensor weight = reader.stored(path + "self_attn." + name + ".weight", {shape_.head_size});
      return for_one_rope(weight.to(at::kFloat)).expand({shape_.heads, -1});
    };
    const Tensor q_norm = for_heads("q_norm");
    return {norm("input_layernorm"),
            {linear("self_attn.q_proj", queries, width, /*rotated=*/true),
             linear("self_attn.k_proj", queries, width, /*rotated=*/true), linear("self_attn.v_proj", queries, width)},
            {reader.hold_floats(at::cat({q_norm, for_heads("k_norm"), at::ones_like(q_norm)})), shape_.head_size, eps_},
            linear("self_attn.o_proj", width, queries),
            norm("post_attention_layernorm"),
            norm("pre_feedforward_layernorm"),
            {linear("mlp.gate_proj", shape_.inner, width), linear("mlp.up_proj", shape_.inner, width)},
            linear("mlp.down_proj", width, shape_.inner),
            norm("post_feedforward_layernorm")};
  }

  void run_layer(Pass& pass, const Gemma4Layer& layer, const ops::Angles& angles, const Tensor& qkv,
                 const Tensor& x) const {
    const auto side_by_side = [&](std::span<const ClippedLinear> parts, const Tensor& in, const Tensor& out) {
      const std::vector<Tensor> columns = out.chunk(std::ssize(parts), 1);
      for (size_t part = 0; part < parts.size(); ++part) parts[part].apply(pass, in, columns[part]);
    };
    pass.for_chunks([&](RowRange patches) {
      const Tensor normed = pass.take_floats(patches.count, shape_.width);
      ops::rms_norm(patches(x), layer.before_attention, normed);
      side_by_side(layer.qkv, normed, patches(qkv));
      ops::rms_norm(patches(qkv), layer.head_norm, patches(qkv));
      ops::rope(patches(qkv), {patches(angles.cos), patches(angles.sin)}, 2 * shape_.heads, shape_.head_size,
                ops::Direction::Forward);
    });
    pass.for_chunks([&](RowRange patches) {
      const Tensor branch = pass.take_floats(patches.count, shape_.width);
      const Tensor gate_up = pass.take(patches.count, 2 * shape_.inner);
      const Tensor inner = pass.take(patches.count, shape_.inner);
      const auto add_branch = [&](const ops::Norm& norm) {
        ops::rms_norm(branch, norm, branch);
        by_blocks(branch, [&](RowRange rows) { rows(patches(x)).add_(rows(branch)); });
      };
      layer.attention_out.apply(pass, pass.attend(qkv, patches, 1), branch);
      add_branch(layer.after_attention);
      ops::rms_norm(patches(x), layer.before_mlp, branch);
      side_by_side(layer.gate_up, branch, gate_up);
      ops::glu(ops::Activation::GeluTanh, gate_up, inner);
      layer.down.apply(pass, inner, branch);
      add_branch(layer.after_mlp);
    });
  }

  Shape shape_;
  double theta_ = 0;
  double eps_ = 0;
  int64_t most_side_ = 0;  // in patches
  bool clips_ = false;
  Linear patches_;
  Tensor positions_;  // the columns' table, and then the rows'
  std::vector<Gemma4Layer> layers_;
  Tensor mean_;  // undefined without `standardize`
  Tensor gains_;
  ops::Norm final_norm_;
  Linear projection_;
};

}  // namespace

std::unique_ptr<Network> read_gemma4(Reader& reader) { return std::make_unique<Gemma4>(reader); }

}  // namespace finetune::vision
