#pragma once

#include "base/files.h"
#include "config/load.h"

namespace finetune {

enum class Network { Allowed, Forbidden };

// For a config that trains an adapter further: fills the keys that the config leaves out with the adapter's values, and
// with those of the run that made the adapter. A given value that the adapter cannot obey is a ConfigError.
ConfigSource inherit_from_parent(ConfigSource source, Network network);

// The `model` folder of the run whose adapter or merged model this is.
std::optional<fs::path> run_that_made(const fs::path& weights);

}  // namespace finetune
