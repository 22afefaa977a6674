#pragma once

#include "model/model.h"

namespace finetune {

// Keeps a loaded base for the next model in this process.
class BaseCache {
 public:
  // The base, if it is the one that is kept. Else nothing, and the kept one is given up.
  Tensor take(const WeightFiles& files, const ModelSetup& setup, const AdapterLayout& adapter, bool changed);
  // The model that the last take() was for, once it is loaded.
  void keep(const Model& model) { bytes_ = key_.empty() ? Tensor() : model.base_bytes(); }

  bool holds_the_same(const BaseCache& other) const { return !key_.empty() && key_ == other.key_; }
  int64_t size() const { return bytes_.defined() ? bytes_.numel() : 0; }

 private:
  std::string key_;  // empty for a base that its run changes
  Tensor bytes_;
};

}  // namespace finetune
