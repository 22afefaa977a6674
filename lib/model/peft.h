#pragma once

#include "base/json.h"
#include "config/config.h"
#include "model/adapter.h"

// Adapters as PEFT describes and stores them.
namespace finetune {

struct PeftAdapter {
  AdapterLayout layout;
  OrderedJson config;               // adapter_config.json
  std::optional<fs::path> weights;  // if it has been trained before

  // A flat CPU buffer.
  Tensor starting_values(uint64_t seed) const;
  // Each file is written whole or not at all.
  void save(const fs::path& folder, const Tensor& flat) const;
  // Of the weights file that save() writes.
  std::string file_sha256(const Tensor& flat) const;
};

// A target that matches no module is a ConfigError.
PeftAdapter new_adapter(const AdapterConfig& settings, const Architecture& model);

// One that does not suit the model, or uses a feature that we lack, is an InputError.
PeftAdapter read_adapter(const fs::path& folder, const Architecture& model);

}  // namespace finetune
