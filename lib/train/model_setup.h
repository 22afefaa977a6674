#pragma once

#include "config/compatibility.h"
#include "model/setup.h"

namespace finetune {

// The folder's model with its quantisation, and the precision and attention method for that hardware.
// The planner fills in the rest.
ModelSetup setup_for(const fs::path& folder, const Config& config, const Hardware& hardware);

}  // namespace finetune
