#pragma once

#include "gguf/model.h"
#include "weights/safetensors.h"

namespace finetune {

// The rows or the columns of Transformers' tensor that llama.cpp has, in its order.
Tensor in_gguf_order(const Tensor& values, int64_t dim, const GgufOrder& order);

// A GGUF model's files, mapped. `tensors` lists what they hold, and must have the counterpart's pieces.
class GgufMapping {
 public:
  explicit GgufMapping(const std::vector<fs::path>& paths);

  std::vector<GgufPart> parts() const;
  bool holds(const Tensor& view) const;
  // A view of the piece's rows as they are stored: of bytes, if the type has blocks.
  Tensor stored(const GgufTensors& tensors, const Counterpart& counterpart, const GgufRows& piece) const;
  // The rows in Transformers' order. They stay in blocks, unless they are to be `unpacked` to float32.
  Tensor rows(const GgufTensors& tensors, const Counterpart& counterpart, bool unpacked) const;
  // Transformers' tensor: a view where the two agree, and otherwise a copy.
  Tensor values(const GgufTensors& tensors, const Counterpart& counterpart) const;

 private:
  std::vector<std::pair<fs::path, std::shared_ptr<const MappedFile>>> files_;
};

// A GGUF's tensor in one of ggml's block formats.
struct StoredBlocks {
  Tensor rows;     // uint8 [out, the bytes of a row], with the rows in Transformers' order
  Tensor columns;  // int64 [in]: where each of Transformers' columns is stored. Undefined if in the same place
};

// A GGUF model's tensors under Transformers' names. WeightFiles describes the functions.
class GgufWeights {
 public:
  explicit GgufWeights(const std::vector<fs::path>& paths);

  const GgufModel& model() const { return model_; }
  const GgufMapping& files() const { return files_; }
  Tensor tensor(const std::string& name) const;
  std::optional<StoredBlocks> blocks(const std::string& name) const;
  void prefetch(const std::string& name) const;
  // Each tensor's name, type and shape, beside its bytes.
  std::vector<std::pair<std::string, std::string_view>> contents() const;

 private:
  GgufMapping files_;
  GgufModel model_;
};

}  // namespace finetune
