#pragma once

#include <string>
#include <vector>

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

}  // namespace finetune
