#pragma once

#include <map>
#include <memory>
#include <string>

#include "arch/architecture.h"
#include "weights/gguf_weights.h"

namespace finetune {

// A model folder's safetensors, whole or in shards, or the GGUF files that the folder stands for. The files are mapped,
// so a tensor costs memory only while it is read.
class WeightFiles {
 public:
  static bool exist(const fs::path& folder);
  explicit WeightFiles(const fs::path& folder);

  const fs::path& folder() const { return folder_; }
  bool has(const std::string& name) const;
  Tensor tensor(const std::string& name) const;  // a GGUF's blocks are dequantised, to float32
  Tensor floats(const std::string& name, at::IntArrayRef shape) const;
  std::vector<std::string> names() const;
  // Empty unless the module's weight is a GGUF's, in blocks.
  std::optional<StoredBlocks> blocks(const std::string& module) const;

  // The name of the tensor with a module's weight or bias. For an expert's module, that may be a stack of all experts.
  enum class Part { Weight, Bias };
  std::string name_of(const Architecture& model, const ModulePlace& place, Part part = Part::Weight) const;
  bool stacks(const Architecture& model, const ModulePlace& place) const;
  // The module's unquantised [out, in] weight or [out] bias: a view of that tensor, which may be strided.
  Tensor floats(const Architecture& model, const ModulePlace& place, Part part = Part::Weight) const;

  // Begins to read the tensor from the disk.
  void prefetch(const std::string& name) const;
  // Drops `part` from this process's resident memory, if `part` is a view of the files.
  void release(const Tensor& part) const;

  // Whether there is a head that differs from the embedding, though config.json ties them.
  bool unties_head(const Architecture& model) const;

  // A hash of config.json's content, and of every tensor's name, shape and evenly spread samples.
  // The hash tells models apart wherever they lie, without reading them whole.
  std::string fingerprint() const;

  const GgufWeights* gguf() const { return gguf_.get(); }  // null for safetensors

 private:
  fs::path folder_;
  fs::path listing_;                                                     // the file that says which tensors there are
  std::map<std::string, std::shared_ptr<const SafetensorsFile>> files_;  // by tensor
  std::vector<std::shared_ptr<const SafetensorsFile>> shards_;
  std::shared_ptr<const GgufWeights> gguf_;
};

// The shape in which the files stack a projection of all the experts, and one module's view of such weights or biases.
std::vector<int64_t> stack_shape(const Projection& projection);
Tensor view_in_stack(const Tensor& stack, const Projection& projection, const ModulePlace& place);

}  // namespace finetune
