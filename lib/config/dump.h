#pragma once

#include "base/json.h"
#include "config/config.h"

namespace finetune {

// Every setting, defaults included. Either form loads again, from any folder, as the same config.
OrderedJson config_to_json(const Config& config);
std::string config_to_yaml(const Config& config);

// The settings that a resumed run must keep, as a flat object from dotted key to value.
OrderedJson result_settings(const Config& config);

// One line, such as "adapter.r: was 8, is now 16", for each difference from the result_settings of an earlier run.
std::vector<std::string> changed_settings(const Json& before, const Config& config);

// Runs and sweeps stored up to release a5c61e3 had other defaults for some keys. Their migrations store those defaults,
// by dotted key, so that a config which leaves the keys out keeps its meaning. `settings` is the run's result_settings.
Json former_defaults(const Json& settings);
// Sets each key of `values`, unless the config already differs from the current default there.
void replace_defaults(Config& config, const Json& values);

}  // namespace finetune
