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
  // As in the files, but without a tied head or what quantisation adds.
  const std::vector<std::string>& names() const { return names_; }
  // Nothing unless the tensor is a layer's matrix.
  std::optional<ModulePlace> place_of(const std::string& name) const;
  // Of the tensors that are stored as they are.
  at::ScalarType stored_type() const;

  // On the CPU. A signal that asks to stop is an Error here, between two tensors.
  Tensor read(const std::string& name);
  // Float32, before the merge.
  Tensor base_of(const ModulePlace& place);
  // `weight` is from base_of.
  void merge(const ModulePlace& place, const Tensor& weight) const;

 private:
  Tensor embedding_matrix(bool of_head);
  Tensor dequantised(const std::string& module, at::IntArrayRef shape);

  WeightReader& reader_;
  AdapterValues adapter_;
  MergeInto into_;
  std::map<std::string, ModulePlace> places_;
  std::vector<std::string> names_;
};

}  // namespace finetune
