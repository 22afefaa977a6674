#pragma once

#include <set>

#include "base/json.h"
#include "config/config.h"

// What the keys of PEFT's adapter_config.json mean.
namespace finetune {

double lora_scale(double alpha, int64_t lora_rank, bool rslora);

// The value of the first pattern that matches the end of the path, from a dot on. It goes into `used`.
double by_pattern(const ModulePatterns& patterns, const std::string& path, double fallback,
                  std::set<std::string>& used);

// A feature of PEFT's that we lack is an InputError, and a key that we do not know gets a warning.
void refuse_other_features(const Fields& config);

// For an adapter that is trained further, and whose config would then describe a training that did not happen: such a
// key is an InputError too.
void refuse_unobeyed_keys(const Fields& config);

// Whether PEFT would adapt the module, by target_modules, exclude_modules and layers_to_transform.
bool is_target(const Fields& config, const std::string& path, int64_t layer);

// Those that trainable_token_indices gives the embedding or the head.
std::vector<int64_t> trained_tokens(const Fields& config, const std::string& path);

// Whether modules_to_save names the module.
bool is_trained_whole(const Fields& config, const std::string& path);

}  // namespace finetune
