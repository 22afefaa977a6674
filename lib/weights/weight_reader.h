#pragma once

#include <c10/core/Event.h>

#include "ops/lora.h"
#include "weights/model_setup.h"
#include "weights/packed_files.h"

namespace finetune {

// The low-rank part that PiSSA or LoftQ takes out of a module's weight before the weight is quantised, if any.
using RemovedParts = std::function<std::optional<ops::LoraModule>(const ModulePlace&)>;

// Brings a model's weights from its files to a device, one at a time. The host stages one piece while a GPU copies the
// one before. Weights are quantised from their stored values, so the codes do not depend on the run's precision.
class WeightReader {
 public:
  WeightReader(const WeightFiles& files, const ModelSetup& setup, at::Device device, RemovedParts removed = {})
      : files_(files), setup_(setup), device_(device), removed_(std::move(removed)) {}

  const WeightFiles& files() const { return files_; }
  const ModelSetup& setup() const { return setup_; }
  at::Device device() const { return device_; }

  // Copies a tensor of the files to the device. Both tensors are contiguous.
  void transfer(const Tensor& mapped, const Tensor& target);
  // The weight as the files hold it, dequantised if need be. `module` is the path without ".weight".
  void read(const std::string& module, const Tensor& target);
  // read() for the embedding or the head. Rows beyond the stored ones become zero.
  void read_embedding(const std::string& module, const Tensor& target);
  Tensor original(const ModulePlace& place);  // read() into a new float32 matrix

  // The weight as a run holds it: in `matrix`, or in a new matrix.
  void fill(const ModulePlace& place, const FrozenMatrix& matrix);
  std::unique_ptr<FrozenMatrix> held(const ModulePlace& place);

 private:
  struct Stage {
    Tensor pinned;
    c10::Event copied{at::kCUDA};
  };

  void read_packed(const StoredPacked& stored, const Tensor& target);
  void read_unquantised(const ModulePlace& place, const Tensor& target);
  void read_stored(const std::string& module, const FrozenMatrix& matrix);

  const WeightFiles& files_;
  const ModelSetup& setup_;
  at::Device device_;
  RemovedParts removed_;
  std::array<std::optional<Stage>, 2> stages_;  // made on first use: a build without CUDA cannot make an event
  size_t pieces_ = 0;
};

// weight += factor * the module's scale * B A, for a float32 weight on any device.
void add_low_rank(const ops::LoraModule& module, double factor, const Tensor& weight);

}  // namespace finetune
