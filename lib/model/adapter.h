#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model/architecture.h"
#include "model/safetensors.h"
#include "ops/lora.h"

namespace finetune {

struct LoraShape {
  int64_t rank;
  double scale;
};

// A matrix in the flat buffers that hold an adapter, its gradient and its moments.
struct AdapterMatrix {
  std::string key;  // in PEFT's file
  int64_t offset;
  int64_t rows;
  int64_t columns;

  Tensor in(const Tensor& flat) const { return flat.narrow(0, offset, rows * columns).view({rows, columns}); }
};

// One product's adapters, as views of a flat buffer.
struct LoraGroup {
  std::vector<ops::LoraModule> modules;
  Tensor a;  // all of theirs, stacked: [ranks, in]

  int64_t ranks() const { return modules.empty() ? 0 : a.size(0); }
};

// Which modules are adapted, and where their matrices lie in a flat float32 buffer.
class AdapterLayout {
 public:
  // By a module's path; nothing leaves it frozen.
  using Choice = std::function<std::optional<LoraShape>(const std::string&)>;

  AdapterLayout(const Architecture& model, const Choice& choose, double dropout);

  int64_t size() const { return size_; }
  int64_t most_ranks() const { return most_ranks_; }  // in one product
  double dropout() const { return dropout_; }
  const std::vector<AdapterMatrix>& matrices() const { return matrices_; }

  LoraGroup group(int64_t layer, Projection projection, const Tensor& flat) const;
  NamedTensors named(const Tensor& flat, const std::string& prefix = "") const;

  // These give flat CPU buffers. A new adapter has a uniform A and a zero B, as in PEFT.
  Tensor initial(uint64_t seed) const;
  Tensor read(const SafetensorsFile& file, const std::string& prefix = "") const;

 private:
  struct Adapted {
    AdapterMatrix a;
    AdapterMatrix b;
    double scale;
    int64_t first_out;
  };

  std::vector<ByProjection<std::vector<Adapted>>> layers_;
  std::vector<AdapterMatrix> matrices_;
  int64_t size_ = 0;
  int64_t most_ranks_ = 0;
  double dropout_;
};

// "base_model.model.<path>.lora_<letter>.weight"
std::string peft_key(const std::string& module_path, char letter);

}  // namespace finetune
