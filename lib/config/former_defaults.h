#pragma once

#include "base/json.h"
#include "config/config.h"

// Some defaults have changed since release a5c61e3. The migrations of runs and sweeps name the former values outright,
// so that a config which leaves those keys out still means what it meant when the work began.
namespace finetune {

// By dotted key, for a run of that time with these result_settings.
Json former_defaults(const Json& settings);

// Gives each of the settings its value, unless the config has another than today's default.
void replace_defaults(Config& config, const Json& values);

}  // namespace finetune
