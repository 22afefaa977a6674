#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "config/config.h"

namespace finetune {

enum class DeviceChoice { Auto, Cuda, Cpu };

struct Hardware {
  bool gpu = false;
  int compute_capability = 0;  // major * 10 + minor, of the oldest GPU: 75 for a T4, 90 for an H100
  int ranks = 1;
};

struct Conflict {
  std::string key;
  std::string message;
};

// The broken rules over backend, quantization, adapter, precision and, when it is known, hardware.
std::vector<Conflict> find_conflicts(const Config& config, const std::optional<Hardware>& hardware = {});

// Throws a ConfigError that lists them, if there are any.
void check_hardware(const Config& config, const Hardware& hardware);

// Never Precision::Auto.
Precision resolve_precision(const Config& config, const Hardware& hardware);

// The bytes that a run may reserve on a device of that size: the lower of trainer.memory_limit and memory_fraction.
std::optional<int64_t> resolve_memory_limit(const TrainerConfig& trainer, int64_t device_bytes);

}  // namespace finetune
