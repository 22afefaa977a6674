#pragma once

#include "hub/settings.h"

namespace finetune::hub {

// An OAuth token from `hf auth login` that is about to expire is exchanged for a new one, which is stored where the
// huggingface_hub library finds it. If that cannot be done, a warning says why, and the old token stays in use.
Settings with_fresh_login(Settings settings);

}  // namespace finetune::hub
