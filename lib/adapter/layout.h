#pragma once

#include <c10/util/accumulate.h>

#include <functional>
#include <map>

#include "adapter/targets.h"
#include "ops/lora.h"
#include "weights/safetensors.h"

namespace finetune {

struct LoraShape {
  int64_t lora_rank;
  double scale;
};

struct AdapterStyle {
  double dropout = 0;
  bool dora = false;
  bool embedding = false;  // the adapter holds the whole embedding, or the whole head
  bool head = false;
  bool frozen_embedding = false;  // the adapter holds that matrix, but does not train it
  bool frozen_head = false;
  ScalarUse scalar = ScalarUse::None;
  std::string embedding_tensor = "weight";  // PEFT's names for the two matrices depend on their wrappers
  std::string head_tensor = "weight";
  // The tokens whose rows the adapter trains. With `shared_rows`, one tensor serves a tied embedding and head.
  std::vector<int64_t> embedding_ids;
  std::vector<int64_t> head_ids;
  bool shared_rows = false;

  bool trains_embedding() const { return embedding || !embedding_ids.empty(); }
  bool changes_embeddings() const { return trains_embedding() || head || !head_ids.empty(); }
  bool unties() const { return embedding || head || (changes_embeddings() && !shared_rows); }
};

// A tensor in the flat buffers that hold an adapter, its gradient and its moments.
struct AdapterTensor {
  std::string key;  // in PEFT's file
  std::vector<int64_t> shape;
  int64_t offset = 0;
  double scale = 0;         // for a LoRA B, its module's scale; otherwise 0
  int64_t interleaved = 1;  // for the experts' B: the modules whose rows alternate in PEFT

  int64_t size() const { return c10::multiply_integers(shape); }
  // Undefined if the adapter has no such tensor, or there is no buffer.
  Tensor in(const Tensor& flat) const {
    return key.empty() || !flat.defined() ? Tensor() : flat.narrow(0, offset, size()).view(shape);
  }

  // The experts' A is [E, rank, in], which PEFT stores as [E rank, in]. Their B is [E, out, rank], so that an expert's
  // values lie together, and PEFT stores that as [out, rank E]. Any other tensor has PEFT's shape.
  bool is_of_experts() const { return shape.size() == 3; }
  std::vector<int64_t> shape_in_peft() const;
  Tensor for_peft(const Tensor& flat) const { return in_peft_order(flat).reshape(shape_in_peft()); }
  // `stored` may lack the last rows.
  void copy_from_peft(const Tensor& stored, const Tensor& flat) const;
  Tensor in_peft_order(const Tensor& flat) const;  // a view, with more dimensions than PEFT's
};

// One matmul's adapters, as views of a flat buffer.
struct LoraGroup {
  std::vector<ops::LoraModule> modules;
  Tensor a;  // every module's A, stacked: [ranks, in]. A projection of all the experts is one module

  int64_t lora_ranks() const { return modules.empty() ? 0 : a.size(-2); }
};

using LayerLora = std::vector<LoraGroup>;  // by site

// Which modules are adapted, and where their tensors lie in a flat float32 buffer. The order is: any frozen embedding
// and head; from first_trained(), the trained embedding and head, tokens' rows, any scalar head and every A; and from
// first_boosted(), every B and DoRA's magnitudes, to which LoRA+ gives a higher learning rate.
class AdapterLayout {
 public:
  // Gives a target's LoRA shape, or nothing if the target stays frozen.
  using Choice = std::function<std::optional<LoraShape>(const LoraTarget&)>;

  AdapterLayout(const Architecture& model, const Choice& choose, const AdapterStyle& style);

  int64_t size() const { return size_; }
  int64_t first_trained() const { return first_trained_; }
  int64_t first_boosted() const { return first_boosted_; }
  int64_t max_lora_rank() const { return max_lora_rank_; }  // summed over one matmul's modules, but not the experts
  const AdapterStyle& style() const { return style_; }
  const std::string& module_prefix() const { return module_prefix_; }
  const std::vector<AdapterTensor>& tensors() const { return tensors_; }
  const AdapterTensor& embedding() const { return embedding_; }
  const AdapterTensor& head() const { return head_; }
  const AdapterTensor& embedding_rows() const { return embedding_rows_; }
  const AdapterTensor& head_rows() const { return style_.shared_rows ? embedding_rows_ : head_rows_; }
  const AdapterTensor& scalar() const { return scalar_; }
  std::optional<LoraShape> shape_of(const LoraTarget& target) const;
  void set_dropout(double probability) { style_.dropout = probability; }

  LoraGroup group(int64_t layer, size_t site, const Tensor& flat) const;
  LayerLora layer(int64_t layer, const Tensor& flat) const;
  bool has_head_lora() const { return head_lora_.has_value(); }
  std::optional<ops::LoraModule> head_lora(const Tensor& flat) const;
  // A checkpoint has the tensors as they lie in the buffer, under a prefix.
  NamedTensors named(const Tensor& flat, const std::string& prefix) const;
  NamedTensors for_peft(const Tensor& flat) const;
  // These two return a flat CPU buffer. A scalar head that the file lacks is new, and starts at zero.
  Tensor read(const SafetensorsFile& checkpoint, const std::string& prefix) const;
  Tensor read_peft(const SafetensorsFile& file) const;

 private:
  struct Adapted {
    AdapterTensor a;
    AdapterTensor b;
    AdapterTensor magnitudes;
    double scale;
    int64_t first_out;
  };

  Adapted adapt(const std::string& path, const LoraShape& lora, int64_t in, const Module& module) const;
  void adapt_layer(const Architecture& model, int64_t layer, const Choice& choose);
  void place(AdapterTensor& tensor, bool aligned = true);
  void place_embeddings(const Architecture& model);

  AdapterStyle style_;
  std::string module_prefix_;
  std::vector<std::vector<std::vector<Adapted>>> layers_;  // by layer and site
  std::map<std::string, LoraShape> shapes_;                // by parameter
  AdapterTensor embedding_;
  AdapterTensor head_;
  AdapterTensor embedding_rows_;
  AdapterTensor head_rows_;
  std::optional<Adapted> head_lora_;
  AdapterTensor scalar_;
  std::vector<AdapterTensor> tensors_;
  int64_t size_ = 0;
  int64_t first_trained_ = 0;
  int64_t first_boosted_ = 0;
  int64_t max_lora_rank_ = 0;
};

// A flat buffer with its layout. The default has no tensors.
struct AdapterValues {
  const AdapterLayout* layout = nullptr;
  Tensor flat;

  // An expert's modules share their A.
  std::optional<ops::LoraModule> module(const ModulePlace& place) const;
  std::optional<ops::LoraModule> operator()(const ModulePlace& place) const { return module(place); }
  Tensor embedding() const { return flat.defined() ? layout->embedding().in(flat) : Tensor(); }
  Tensor head() const { return flat.defined() ? layout->head().in(flat) : Tensor(); }
  Tensor scalar() const { return flat.defined() ? layout->scalar().in(flat) : Tensor(); }
};

constexpr const char* kTokenRows = "token_adapter.trainable_tokens_delta";  // holds the rows, not their change

// "base_model.model.<path>.<tensor>"
std::string peft_key(const std::string& module_path, std::string_view tensor);

}  // namespace finetune
