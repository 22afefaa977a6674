#pragma once

#include "adapter/layout.h"
#include "config/compatibility.h"
#include "data/packing.h"
#include "model/model.h"
#include "weights/weight_files.h"

namespace finetune {

// The folder's model with its quantisation, and the precision and attention method for that hardware.
// The planner fills in the rest.
ModelSetup setup_for(const fs::path& folder, const Config& config, const Hardware& hardware);

// A ConfigError if the config asks for what a base that comes quantised cannot give.
void check_against_base(const Config& config, const Architecture& model);

// A style of attention with every feature that any of the model's layers has.
ops::AttentionStyle hardest_attention(const Architecture& model);

struct SharingLimit {
  int64_t longest_row;  // that may share a prefix
  std::string reason;
};

SharingLimit sharing_limit(const Config& config, const ModelSetup& setup);

// Shares prefixes within that limit.
Packer packer_for(const Examples& examples, const Config& config, const ModelSetup& setup);

// Where a CPU computes in float32 and the files hold the embedding and the head in 16 bits, keeps those as they are.
// The results are the same, and reading the head is half of what decoding a token costs a small model.
void keep_narrow_embeddings(ModelSetup& setup, const WeightFiles& files, const AdapterLayout& adapter);

// Completes the setup by what only the files tell: where the decoder's tensors are, the table of layer inputs, and
// whether they hold another head although config.json ties it. Returns true if the setup has changed.
bool follow_files(ModelSetup& setup, const WeightFiles& files);

// Keeps a loaded base for the next model in this process.
class BaseCache {
 public:
  // The kept base, if this model has the same one. Otherwise undefined tensors, and the kept base is freed.
  BaseBytes take(const WeightFiles& files, const ModelSetup& setup, const AdapterLayout& adapter, bool changed);
  // Called with the model of the last take(), once that model is loaded.
  void keep(const Model& model) { bytes_ = key_.empty() ? BaseBytes() : model.base_bytes(); }

  bool holds_the_same(const BaseCache& other) const { return !key_.empty() && key_ == other.key_; }
  int64_t size() const { return bytes_.defined() ? bytes_.device.numel() : 0; }
  int64_t size_on_host() const { return bytes_.defined() ? bytes_.host.numel() : 0; }
  int64_t streamed_layers() const { return bytes_.streamed_layers; }
  // By a model that is still alive, so that take() could free nothing.
  bool in_use() const { return bytes_.device.use_count() > 1; }

 private:
  std::string key_;  // empty for a base that its run changes
  BaseBytes bytes_;
};

}  // namespace finetune
