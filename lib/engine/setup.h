#pragma once

#include "config/compatibility.h"
#include "data/packing.h"
#include "weights/model_setup.h"
#include "weights/weight_files.h"

namespace finetune {

// The folder's model with its quantisation, and the precision and attention method for that hardware.
// The planner fills in the rest.
ModelSetup setup_for(const fs::path& folder, const Config& config, const Hardware& hardware);

// Shares the rows' prefix where the config and the model allow it.
Packer packer_for(const Examples& examples, const Config& config, const ModelSetup& setup);

// Where the files hold a head of their own that config.json does not tell of. Says whether they do.
bool untie_head(ModelSetup& setup, const WeightFiles& files);

}  // namespace finetune
