#pragma once

#include "adapter/layout.h"
#include "weights/weight_reader.h"

namespace finetune {

enum class MergeInto { Trained, Original };  // the base as a run holds it, or as its files have it

// A model's tensors with an adapter merged in, made one at a time.
class MergedWeights {
 public:
  MergedWeights(WeightReader& reader, AdapterValues adapter, MergeInto into);

  const WeightFiles& files() const { return reader_.files(); }
  const Architecture& architecture() const { return reader_.setup().architecture; }
  bool tied() const {
    return architecture().tied_head &&
           (!adapter_.flat.defined() || (!adapter_.layout->style().unties() && !adapter_.layout->has_head_lora()));
  }
  // A reward model has `score` in place of lm_head.
  bool is_reward_model() const { return adapter_.scalar().defined(); }
  // The tensors' names, as in the files, but without a tied head or a quantised weight's side tensors.
  const std::vector<std::string>& names() const { return names_; }
  // Returns nothing unless the tensor is one module's matrix.
  std::optional<ModulePlace> place_of(const std::string& name) const;
  // The type of the files' unquantised tensors.
  at::ScalarType stored_type() const;

  // A merged tensor, on the CPU. Throws an Error if a signal has asked the program to stop.
  Tensor read(const std::string& name);
  Tensor read(const ModulePlace& place);
  // The weight in float32, before the merge.
  Tensor base_of(const ModulePlace& place);
  // Merges in place. `weight` is from base_of.
  void merge(const ModulePlace& place, const Tensor& weight) const;

 private:
  bool is_stacked(const ModulePlace& place) const;  // in the written model
  Tensor embedding_matrix(bool of_head);
  Tensor dequantised(const std::string& module, at::IntArrayRef shape);

  WeightReader& reader_;
  AdapterValues adapter_;
  MergeInto into_;
  std::multimap<std::string, ModulePlace> places_;  // by tensor, which may be a stack of experts
  std::vector<std::string> names_;
};

struct FolderFormat {
  at::ScalarType dtype;
  // With the next two fields, the layers' linear modules are stored in bitsandbytes' format. Transformers reads
  // experts in no such format.
  std::optional<QuantizationConfig> quantization;
  std::function<std::unique_ptr<FrozenMatrix>(const ModulePlace&)> quantise;
  std::optional<std::string> chat_template;  // replaces the config's template
};

// Makes a Hugging Face model folder, tensor by tensor, with the base's tokenizer and the config's chat template and
// RoPE scaling.
void write_model_folder(const fs::path& folder, MergedWeights& weights, const FolderFormat& format,
                        const Config& config);

// Returns nothing if the folder holds weights and only such files as write_model_folder writes.
std::optional<std::string> why_not_a_written_model(const fs::path& folder);

}  // namespace finetune
