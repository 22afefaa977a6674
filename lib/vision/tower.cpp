#include "vision/tower.h"

#include <fmt/ranges.h>

#include "base/sha256.h"
#include "ops/dispatch.h"
#include "vision/network.h"

namespace finetune {
namespace {

constexpr int64_t kGpuAllocatorSlack = 64 << 20;  // the allocator reserves whole segments of up to 20 MiB

std::unique_ptr<vision::Network> read_network(const VisionSpec& spec, vision::Reader& reader) {
  if (spec.tower == VisionSpec::Tower::Qwen) return read_qwen(reader, spec.deep_layers);
  if (spec.tower == VisionSpec::Tower::Gemma3) return read_gemma3(reader);
  return spec.tower == VisionSpec::Tower::Gemma4 ? read_gemma4(reader) : read_idefics3(reader);
}

// A GPU that has bfloat16 also has flash attention.
ops::AttentionMethod tower_attention(int64_t head_size, at::DeviceType device, at::ScalarType dtype,
                                     TowerKernels kernels) {
  using enum ops::AttentionMethod;
  if (kernels.plain) return Plain;
  if (device != at::kCUDA) return kernels.portable ? Plain : Cpu;
  if (head_size % 8 != 0) return Plain;
  return dtype == at::kBFloat16 && head_size <= 256 && !kernels.portable ? Flash : Efficient;
}

// Without files, the weights are on the meta device, and the tower only measures.
class FrozenTower final : public Tower {
 public:
  FrozenTower(const Architecture& model, const WeightFiles* files, ops::Arena weights, at::DeviceType device,
              at::ScalarType dtype, TowerKernels kernels)
      : source_(model.vision.value().file.source()),
        columns_((1 + model.vision.value().deep_layers) * model.hidden),
        dtype_(dtype),
        weights_(std::move(weights)) {
    vision::Reader reader(model, files, weights_, dtype);
    network_ = read_network(model.vision.value(), reader);
    largest_weight_ = reader.largest_weight();
    const vision::Shape& shape = network_->shape();
    attention_ = {.heads = shape.heads,
                  .kv_heads = shape.heads,
                  .head_size = shape.head_size,
                  .method = tower_attention(shape.head_size, device, dtype, kernels),
                  .device = device,
                  .element_size = static_cast<int64_t>(c10::elementSize(dtype))};
  }

  Tensor features(const Picture& view, const PixelScale& scale) const override {
    ensure(std::ssize(view.rgb) == 3 * view.size.width * view.size.height, "a picture has all its pixels");
    const simd::SerialLibTorch serial;
    const vision::PatchGrid grid = grid_of(view.size);
    ops::Arena arena(weights_.device(), measure(grid).arena);
    vision::Pass pass(network_->shape(), grid, attention_, dtype_, arena, &view, scale);
    Tensor result = empty_features(grid, weights_.device());
    network_->run(pass, result);
    if (std::isfinite(result.min().item<float>()) && std::isfinite(result.max().item<float>())) return result;
    if (dtype_ == at::kHalf) {
      throw ConfigError(
          "trainer.precision: the vision tower overflows float16. Use float32, or bfloat16 on sm_80 and later.");
    }
    throw InputError("{}: the vision tower gives features that are not finite. Fetch the model's weights again.",
                     source_);
  }

  int64_t weight_bytes() const { return weights_.peak(); }

  int64_t work_bytes(const View& view) const {
    const vision::PatchGrid grid = grid_of(view.size);
    if (view.tokens() != tokens_of(grid)) refuse_size(view.size);
    const auto [arena, temporaries] = measure(grid);
    const int64_t running = arena + temporaries + static_cast<int64_t>(empty_features(grid, at::kMeta).nbytes());
    // Loading may make two float32 copies of a weight on the host, and a reference matmul makes one.
    const int64_t copy = 4 * largest_weight_;
    const int64_t work = running + (attention_.method == ops::AttentionMethod::Plain ? copy : 0);
    return attention_.device == at::kCUDA ? work + kGpuAllocatorSlack : std::max(work, 3 * copy);
  }

 private:
  struct PassBytes {
    int64_t arena;
    int64_t temporaries;
  };

  [[noreturn]] void refuse_size(PictureSize size) const {
    throw InputError(
        "{}: the vision tower disagrees with the processor about a view of {} x {} pixels. Check the sizes in "
        "preprocessing.image_processor_kwargs, and that all files come from one model.",
        source_, size.width, size.height);
  }

  vision::PatchGrid grid_of(PictureSize size) const {
    const vision::Shape& shape = network_->shape();
    const vision::PatchGrid grid{size.height / shape.patch, size.width / shape.patch, shape.merge};
    const int64_t token = shape.patch * shape.merge;
    if (grid.count() == 0 || size.width % token != 0 || size.height % token != 0 || !network_->takes(grid))
      refuse_size(size);
    return grid;
  }

  int64_t tokens_of(const vision::PatchGrid& grid) const { return grid.count() / network_->shape().token_patches(); }

  Tensor empty_features(const vision::PatchGrid& grid, at::Device device) const {
    return at::empty({tokens_of(grid), columns_}, at::device(device).dtype(dtype_));
  }

  PassBytes measure(const vision::PatchGrid& grid) const {
    ops::Arena arena;
    vision::Pass pass(network_->shape(), grid, attention_, dtype_, arena, nullptr, {});
    network_->run(pass, empty_features(grid, at::kMeta));
    return {arena.peak(), pass.temporary_bytes()};
  }

  std::string source_;
  int64_t columns_;
  at::ScalarType dtype_;
  ops::Arena weights_;
  std::unique_ptr<const vision::Network> network_;
  int64_t largest_weight_ = 0;
  ops::AttentionSetup attention_{};
};

}  // namespace

TowerBytes tower_bytes(const Architecture& model, const View& largest, at::DeviceType device, at::ScalarType dtype,
                       TowerKernels kernels) {
  const FrozenTower tower(model, nullptr, {}, device, dtype, kernels);
  return {tower.weight_bytes(), tower.work_bytes(largest)};
}

std::unique_ptr<Tower> load_tower(const Architecture& model, const WeightFiles& files, at::Device device,
                                  at::ScalarType dtype, TowerKernels kernels) {
  const int64_t bytes = FrozenTower(model, nullptr, {}, device.type(), dtype, kernels).weight_bytes();
  return std::make_unique<FrozenTower>(model, &files, ops::Arena(device, bytes), device.type(), dtype, kernels);
}

std::string tower_fingerprint(const Architecture& model, const WeightFiles& files) {
  Json settings = model.vision.value().file.json();
  for (const char* incidental : {"_name_or_path", "transformers_version", "text_config"}) settings.erase(incidental);
  Sha256 hash;
  hash.add(settings.dump());
  for (const std::string& name : files.names()) {
    const auto holds = [&](const std::string& tower) {
      return tower.find("audio") == std::string::npos && ("." + name).find("." + tower + ".") != std::string::npos;
    };
    if (std::ranges::none_of(model.naming.towers, holds)) continue;
    const Tensor tensor = files.tensor(name);
    hash.add(fmt::format("{} {} [{}]\n", name, c10::toString(tensor.scalar_type()), fmt::join(tensor.sizes(), ",")));
    hash.add(bytes_of(tensor));
    files.release(tensor);
  }
  return hash.finish();
}

}  // namespace finetune
