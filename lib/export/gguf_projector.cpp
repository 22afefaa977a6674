#include "export/gguf_projector.h"

#include <ATen/TensorOperators.h>

#include <cmath>

#include "base/strings.h"

// Keys and names follow tools/mtmd in llama.cpp's build 9222.
namespace finetune {
namespace {

using TowerKind = VisionSpec::Tower;

constexpr const char* kPatches = "v.patch_embd.weight";
constexpr const char* kPositions = "v.position_embd.weight";

// A part of a tensor's name in Transformers, and llama.cpp's word for that part. The renamings apply in this order.
const std::vector<std::pair<std::string_view, std::string_view>> kTowerRenamings = {
    // Qwen
    {"patch_embed.proj.", "v.patch_embd."},
    {"pos_embed.", "v.position_embd."},
    {"blocks.", "v.blk."},
    {"attn.qkv.", "attn_qkv."},
    {"attn.proj.", "attn_out."},
    {".norm1.", ".ln1."},
    {".norm2.", ".ln2."},
    {"linear_fc", "fc"},
    {"merger.norm.", "v.post_ln."},
    {"merger.fc1.", "mm.0."},
    {"merger.fc2.", "mm.2."},
    // SigLIP, and the connectors of Gemma 3 and Idefics3
    {"embeddings.patch_embedding.", "v.patch_embd."},
    {"embeddings.position_embedding.", "v.position_embd."},
    {"encoder.layers.", "v.blk."},
    {"self_attn.q_proj.", "attn_q."},
    {"self_attn.k_proj.", "attn_k."},
    {"self_attn.v_proj.", "attn_v."},
    {"self_attn.out_proj.", "attn_out."},
    {"layer_norm", "ln"},
    {"mlp.fc1.", "ffn_up."},
    {"mlp.fc2.", "ffn_down."},
    {"post_layernorm.", "v.post_ln."},
    {"mm_soft_emb_norm.", "mm.soft_emb_norm."},
    {"mm_input_projection_", "mm.input_projection."},
    {"modality_projection.proj.", "mm.model.fc."},
    // Gemma 4
    {"patch_embedder.input_proj.", "v.patch_embd."},
    {"patch_embedder.position_embedding_table", kPositions},
    {".linear.", "."},
    {"self_attn.o_proj.", "attn_out."},
    {"self_attn.", "attn_"},
    {"mlp.gate_proj.", "ffn_gate."},
    {"mlp.up_proj.", "ffn_up."},
    {"mlp.down_proj.", "ffn_down."},
    {"input_layernorm.", "ln1."},
    {"post_attention_layernorm.", "attn_post_norm."},
    {"pre_feedforward_layernorm.", "ln2."},
    {"post_feedforward_layernorm.", "ffn_post_norm."},
    {"std_", "v.std_"},
    {"embedding_projection.", "mm.input_projection."}};

// Returns nothing for a tensor that the vision tower does not read.
std::optional<std::string> name_in_projector(const std::string& whole, const std::vector<int64_t>& deep_blocks) {
  std::string name;
  for (const std::string_view part :
       {"visual.", "vision_tower.", "vision_model.", "multi_modal_projector.", "embed_vision.", "connector."}) {
    if (const size_t at = whole.find(part); at != std::string::npos) name = whole.substr(at + part.size());
  }
  for (const auto& [from, to] : kTowerRenamings) replace_all(name, from, to);
  for (size_t index = 0; index < deep_blocks.size(); ++index) {
    replace_all(name, fmt::format("deepstack_merger_list.{}.", index),
                fmt::format("v.deepstack.{}.", deep_blocks[index]));
  }
  return name.starts_with("v.") || name.starts_with("mm.") ? std::optional(name) : std::nullopt;
}

int64_t side_of_square(int64_t area) { return std::lround(std::sqrt(area)); }

// The sizes come from the tensors' shapes, where those tell.
class ProjectorBuilder {
 public:
  ProjectorBuilder(MergedWeights& weights, const PictureProcessor& processor)
      : model_(weights.architecture()),
        vision_(model_.vision.value()),
        config_(vision_.file.object("vision_config")),
        processor_(processor) {
    if (vision_.deep_layers > 0)
      deep_blocks_ = config_.get<std::vector<int64_t>>("deepstack_visual_indexes", std::vector<int64_t>{8, 16, 24});
    for (const std::string& name : weights.names()) {
      if (const auto own = name_in_projector(name, deep_blocks_))
        tensors_[*own] = [&weights, name] { return weights.read(name); };
    }
  }

  GgufFile build(StoredType type) && {
    switch (vision_.tower) {
      case TowerKind::Qwen:
        add_qwen();
        break;
      case TowerKind::Gemma3:
        add_gemma3();
        break;
      case TowerKind::Gemma4:
        add_gemma4();
        break;
      case TowerKind::Idefics3:
        add_idefics3();
        break;
    }
    add_pixel_scale();
    file_.set("general.file_type", traits_of(type).file_type);
    for (const auto& [name, make] : tensors_) {
      // llama.cpp rounds a matmul's input to its weight's type, and Gemma's pooled features may overflow float16.
      const bool narrows = !name.starts_with("v.patch_embd") && name != kPositions && !name.starts_with("mm.input_");
      const std::vector<int64_t> sizes = shape(name);
      file_.add(name, sizes, narrows ? type : StoredType::Float32, [sizes, read = make] { return read().view(sizes); });
    }
    return std::move(file_);
  }

 private:
  static void require(bool holds, std::string_view feature) {
    if (!holds)
      throw ConfigError("llama.cpp cannot follow the vision tower's {}. Export the model as `merged`.", feature);
  }

  // A scalar becomes a vector.
  std::vector<int64_t> shape(const std::string& name) const {
    if (!tensors_.contains(name)) throw InputError("the base's files lack the vision tower's tensor for {}.", name);
    const Tensor tensor = tensors_.at(name)();
    return tensor.dim() == 0 ? std::vector<int64_t>{1} : tensor.sizes().vec();
  }

  void require_shape(const std::string& name, const std::vector<int64_t>& expected) const {
    require(shape(name) == expected, fmt::format("{}, whose shape is not that of config.json", name));
  }

  void change(const std::string& from, const std::string& to, const std::function<Tensor(const Tensor&)>& how) {
    tensors_[to] = [how, read = tensors_.at(from)] { return how(read()).contiguous(); };
  }

  void count(const std::string& key, int64_t value) { file_.set("clip.vision." + key, static_cast<uint32_t>(value)); }
  int64_t width() const { return shape(kPatches).front(); }
  int64_t patches_across() const { return side_of_square(shape(kPositions).front()); }
  int64_t depth() const {
    return std::ranges::count_if(tensors_, [](const auto& tensor) { return tensor.first.ends_with("ffn_up.weight"); });
  }

  void add_sizes(const std::string& projector, int64_t heads, double eps, int64_t patch, int64_t picture_side) {
    for (const char* key : {"hidden_act", "hidden_activation"})
      require(config_.get<std::string>(key, "gelu_pytorch_tanh") == "gelu_pytorch_tanh", key);
    file_.set<std::string>("general.architecture", "clip");
    file_.set<std::string>("general.type", "mmproj");
    file_.set("clip.has_vision_encoder", true);
    file_.set("clip.projector_type", projector);
    file_.set("clip.use_gelu", true);
    file_.set("clip.vision.attention.layer_norm_epsilon", static_cast<float>(eps));
    count("attention.head_count", heads);
    count("embedding_length", width());
    count("feed_forward_length", shape("v.blk.0.ffn_up.weight").front());
    count("block_count", depth());
    count("projection_dim", model_.hidden);
    count("patch_size", patch);
    count("image_size", picture_side);
  }

  // llama.cpp computes (pixel / 255 - mean) / deviation.
  void add_pixel_scale() {
    const PixelScale pixels = processor_.pixel_scale();
    std::vector<float> means;
    std::vector<float> deviations;
    for (size_t channel = 0; channel < pixels.scale.size(); ++channel) {
      deviations.push_back(1 / (255 * pixels.scale.at(channel)));
      means.push_back(-pixels.shift.at(channel) * deviations.back());
    }
    file_.set("clip.vision.image_mean", means);
    file_.set("clip.vision.image_std", deviations);
  }

  void require_theta(double theta) const {
    require(config_.object("rope_parameters").positive("rope_theta", theta) == theta, "rope_theta");
  }

  // llama.cpp has a convolution for each of a patch's two frames.
  void add_qwen() {
    const int64_t patch = config_.count("patch_size", 16);
    require(config_.count("spatial_merge_size", 2) == 2, "spatial_merge_size");
    require(config_.count("temporal_patch_size", 2) == 2, "temporal_patch_size");
    require_theta(1e4);
    require_shape(kPatches, {width(), 3, 2, patch, patch});
    add_sizes("qwen3vl_merger", config_.count("num_heads", 16), 1e-6, patch, patches_across() * patch);
    count("spatial_merge_size", 2);
    std::vector<bool> is_deep;
    for (int64_t block = 0; block < depth(); ++block) is_deep.push_back(std::ranges::count(deep_blocks_, block) > 0);
    file_.set("clip.vision.is_deepstack_layers", is_deep);
    change(kPatches, kPatches + std::string(".1"), [](const Tensor& frames) { return frames.select(2, 1); });
    change(kPatches, kPatches, [](const Tensor& frames) { return frames.select(2, 0); });
  }

  // Returns a view's side, in pixels.
  int64_t add_siglip(const std::string& projector, int64_t usual_heads) {
    const int64_t patch = shape(kPatches).back();
    const int64_t side = patches_across() * patch;
    require(processor_.largest_view().size == PictureSize{side, side}, "pictures of another size than image_size");
    // llama.cpp would take such an MLP for one of an old file, and swap its two matrices.
    require(shape("v.blk.0.ffn_up.weight").front() != width(), "intermediate_size");
    add_sizes(projector, config_.count("num_attention_heads", usual_heads), config_.positive("layer_norm_eps", 1e-6),
              patch, side);
    count("projector.scale_factor", patches_across() / processor_.largest_view().rows);
    return side;
  }

  void add_gemma3() {
    const std::string norm = "mm.soft_emb_norm.weight";
    add_siglip("gemma3", 12);
    require_shape(norm, {width()});
    change(norm, norm, [](const Tensor& weight) { return weight.to(at::kFloat) + 1; });
  }

  // The last view is the whole picture. With a size of 0, llama.cpp cuts no tiles.
  void add_idefics3() {
    const int64_t side = add_siglip("idefics3", 16);
    count("preproc_image_size", side * side_of_square(std::ssize(processor_.views({side, side})) - 1));
  }

  // llama.cpp makes the patches' matmul a convolution, and does not use image_size.
  void add_gemma4() {
    const int64_t patch = config_.count("patch_size", 16);
    const int64_t heads = config_.count("num_attention_heads", 12);
    require(config_.count("num_key_value_heads", 12) == heads, "num_key_value_heads");
    require(config_.count("head_dim", 64) * heads == width(), "head_dim");
    require_theta(100);
    require_shape(kPatches, {width(), patch * patch * 3});
    add_sizes("gemma4v", heads, config_.positive("rms_norm_eps", 1e-6), patch, 14 * patch);
    count("projector.scale_factor", config_.count("pooling_kernel_size", 3));
    change(kPatches, kPatches, [patch](const Tensor& weight) {
      return weight.reshape({-1, patch, patch, 3}).permute({0, 3, 1, 2});
    });
  }

  const Architecture& model_;
  const VisionSpec& vision_;
  Fields config_;
  const PictureProcessor& processor_;
  std::vector<int64_t> deep_blocks_;                        // whose outputs go to the decoder's first layers
  std::map<std::string, std::function<Tensor()>> tensors_;  // by llama.cpp's names
  GgufFile file_;
};

}  // namespace

fs::path projector_path(const fs::path& gguf) { return gguf.parent_path() / ("mmproj-" + gguf.filename().string()); }

// A tower is small beside its decoder, and its rows are often no multiples of Q8_0's block.
GgufFile gguf_projector(MergedWeights& weights, const PictureProcessor& processor, StoredType type) {
  return ProjectorBuilder(weights, processor).build(type == StoredType::Q8 ? StoredType::Float16 : type);
}

std::string picture_flags(const PictureProcessor& processor) {
  const auto limits = processor.token_limits();
  return limits ? fmt::format(" --image-min-tokens {} --image-max-tokens {}", limits->front(), limits->back()) : "";
}

}  // namespace finetune
