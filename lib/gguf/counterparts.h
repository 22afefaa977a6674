#pragma once

#include "arch/architecture.h"
#include "arch/gguf_header.h"

// Where llama.cpp keeps each of Transformers' tensors. The export goes by this one way, and reading the other.
namespace finetune {

// Transformers' index for each of llama.cpp's. Empty if the two agree.
using GgufOrder = std::vector<int64_t>;

// Consecutive rows of a GGUF tensor, or of one expert's matrix in that tensor.
struct GgufRows {
  std::string tensor;
  int64_t count = 0;
  GgufOrder order;
  int64_t first = 0;
  int64_t all = count;  // the matrix's rows
};

// One of Transformers' tensors, seen as a matrix of shape[0] rows.
struct Counterpart {
  std::string name;  // in Transformers' files
  std::vector<int64_t> shape;
  std::vector<GgufRows> pieces;  // more than one only where a file divides the rows among tensors
  GgufOrder columns;
  int64_t expert = 0;
  int64_t experts = 0;       // that the GGUF tensor stacks; 0 if it is no stack
  double offset = 0;         // that llama.cpp adds to the values
  bool exponential = false;  // llama.cpp has -exp(value)
  bool quantisable = false;  // a linear module's weight, or an embedding

  int64_t width() const;
  std::vector<int64_t> stored_shape(const GgufRows& piece) const;
  std::optional<uint32_t> type_in(const GgufTensors& file) const;  // nothing if the pieces differ in type
};

// Converters join some modules into one tensor, or divide them. `file` shows which way; without it, a module is a
// tensor.
Counterpart weight_counterpart(const Architecture& model, const ModulePlace& place, const GgufTensors* file = nullptr);
Counterpart bias_counterpart(const Architecture& model, const ModulePlace& place, const GgufTensors* file = nullptr);
Counterpart embedding_counterpart(const Architecture& model, const std::string& name, bool of_head);
// The embedding, the norms and so on. `head` is the module that the file has as its head, if any.
std::vector<Counterpart> counterparts_outside_layers(const Architecture& model, const std::optional<std::string>& head);
// A layer's norms and vectors.
std::vector<Counterpart> small_counterparts(const Architecture& model, int64_t layer);

}  // namespace finetune
