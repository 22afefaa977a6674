#pragma once

#include "adapter/layout.h"
#include "config/compatibility.h"
#include "data/packing.h"
#include "weights/model_setup.h"
#include "weights/weight_files.h"

namespace finetune {

// The folder's model with its quantisation, and the precision and attention method for that hardware.
// The planner fills in the rest.
ModelSetup setup_for(const fs::path& folder, const Config& config, const Hardware& hardware);

ScalarUse scalar_use(const TrainerConfig& trainer);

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

// Where the files hold a head of their own that config.json does not tell of. Says whether they do.
bool untie_head(ModelSetup& setup, const WeightFiles& files);

}  // namespace finetune
