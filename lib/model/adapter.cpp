#include "model/adapter.h"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <cmath>

#include "kernels/random.h"

namespace finetune {
namespace {

constexpr int64_t kOffsetMultiple = 8;  // aligns the gradients that products write

}  // namespace

std::string peft_key(const std::string& module_path, char letter) {
  return fmt::format("base_model.model.{}.lora_{}.weight", module_path, letter);
}

AdapterLayout::AdapterLayout(const Architecture& model, const Choice& choose, double dropout)
    : layers_(model.depth()), dropout_(dropout) {
  const auto place = [&](AdapterMatrix& matrix) {
    matrix.offset = size_;
    size_ += matrix.rows * matrix.columns;
    matrices_.push_back(matrix);
  };
  for (int64_t layer = 0; layer < model.depth(); ++layer) {
    for (const Projection projection : kProjections) {
      const ProjectionShape& shape = model.projections[projection];
      std::vector<Adapted>& adapted = layers_[layer][projection];
      int64_t ranks = 0;
      for (const Module& module : shape.modules) {
        const std::string path = model.module_path(layer, module.name);
        const std::optional<LoraShape> lora = choose(path);
        if (!lora) continue;
        adapted.push_back({{peft_key(path, 'A'), 0, lora->rank, shape.in},
                           {peft_key(path, 'B'), 0, module.out, lora->rank},
                           lora->scale,
                           module.first_out});
        place(adapted.back().a);  // with no gap, so that the group's A is one matrix
        ranks += lora->rank;
      }
      for (Adapted& module : adapted) {
        size_ = ops::round_up(size_, kOffsetMultiple);
        place(module.b);
      }
      size_ = ops::round_up(size_, kOffsetMultiple);
      most_ranks_ = std::max(most_ranks_, ranks);
    }
  }
}

LoraGroup AdapterLayout::group(int64_t layer, Projection projection, const Tensor& flat) const {
  const std::vector<Adapted>& adapted = layers_[layer][projection];
  LoraGroup group;
  if (adapted.empty()) return group;
  AdapterMatrix stacked{"", adapted.front().a.offset, 0, adapted.front().a.columns};
  for (const Adapted& module : adapted) {
    group.modules.push_back({module.a.in(flat), module.b.in(flat), module.scale, stacked.rows, module.first_out});
    stacked.rows += module.a.rows;
  }
  group.a = stacked.in(flat);
  return group;
}

NamedTensors AdapterLayout::named(const Tensor& flat, const std::string& prefix) const {
  NamedTensors tensors;
  for (const AdapterMatrix& matrix : matrices_) tensors[prefix + matrix.key] = matrix.in(flat);
  return tensors;
}

Tensor AdapterLayout::initial(uint64_t seed) const {
  const Tensor flat = at::zeros({size_});
  for (const AdapterMatrix& matrix : matrices_) {
    if (!matrix.key.ends_with("lora_A.weight")) continue;
    uint64_t key = seed;
    for (const char letter : matrix.key) key = kernels::fold(key, letter);
    const float bound = 1 / std::sqrt(static_cast<float>(matrix.columns));
    float* values = flat.data_ptr<float>() + matrix.offset;
    for (int64_t i = 0; i < matrix.rows * matrix.columns; ++i) {
      values[i] = bound * static_cast<float>(static_cast<int32_t>(kernels::fold(key, i))) * 0x1p-31F;
    }
  }
  return flat;
}

Tensor AdapterLayout::read(const SafetensorsFile& file, const std::string& prefix) const {
  const Tensor flat = at::zeros({size_});
  for (const AdapterMatrix& matrix : matrices_) {
    matrix.in(flat).copy_(file.floats(prefix + matrix.key, {matrix.rows, matrix.columns}));
  }
  return flat;
}

}  // namespace finetune
