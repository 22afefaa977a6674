#pragma once

#include <memory>
#include <span>

#include "arch/architecture.h"
#include "ops/tensors.h"
#include "picture/processor.h"
#include "weights/weight_files.h"

namespace finetune {

// What a tower takes on its device, in bytes.
struct TowerBytes {
  int64_t weights = 0;
  int64_t work = 0;  // a bound on all that features() allocates

  int64_t total() const { return weights + work; }
};

// trainer.kernels: plain, and trainer.portable_attention. They choose the method of attention.
struct TowerKernels {
  bool plain = false;
  bool portable = false;
};

// A frozen vision tower, with its projection into the decoder's embedding space. It has no backward pass.
class Tower {
 public:
  virtual ~Tower() = default;

  // [the view's tokens, (1 + VisionSpec::deep_layers) * hidden], on the device, in the compute type. The first columns
  // replace the tokens' embeddings. Each further group is added after one of the decoder's first layers.
  // Features that are not finite are an error. One thread at a time may call this, or any of the CPU's kernels.
  virtual at::Tensor features(const Picture& view, const PixelScale& scale) const = 0;
};

// From config.json alone, for views up to `largest`. A view that the tower cannot take is an InputError. A GPU also
// needs the workspace that all matmuls share.
TowerBytes tower_bytes(const Architecture& model, const View& largest, at::DeviceType device, at::ScalarType dtype,
                       TowerKernels kernels = {});
std::unique_ptr<Tower> load_tower(const Architecture& model, const WeightFiles& files, at::Device device,
                                  at::ScalarType dtype, TowerKernels kernels = {});
// A hash of the tower's settings and of its tensors in the files.
std::string tower_fingerprint(const Architecture& model, const WeightFiles& files);

}  // namespace finetune
