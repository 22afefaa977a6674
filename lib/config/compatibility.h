#pragma once

#include "config/config.h"

namespace finetune {

enum class DeviceChoice { Auto, Cuda, Cpu };

struct Hardware {
  bool gpu = false;
  int compute_capability = 0;  // major * 10 + minor, of the oldest GPU: 75 for a T4, 90 for an H100
  int ranks = 1;
};

// The broken rules over backend, quantization, adapter, precision and any known hardware, each as a key and a message.
using Conflicts = std::vector<std::pair<std::string, std::string>>;
Conflicts find_conflicts(const Config& config, const std::optional<Hardware>& hardware = {});
// Throws a ConfigError that lists the conflicts, if there are any.
void check_hardware(const Config& config, const Hardware& hardware);

// The settings that rule out an adapter's target_parameters, if it has any, each as a key and a fix.
Conflicts conflicts_with_parameters(const AdapterConfig& adapter);

// Never Precision::Auto.
Precision resolve_precision(const Config& config, const Hardware& hardware);

// The bytes that a run may reserve on a device of that size: the lower of trainer.memory_limit and memory_fraction.
std::optional<int64_t> resolve_memory_limit(const TrainerConfig& trainer, int64_t device_bytes);

// A model of GPU, for planning on a machine that lacks it.
struct Card {
  std::string name;
  int compute_capability;  // as in Hardware
  int64_t memory;          // bytes, as nvidia-smi gives them

  // Whether the driver reports a card of this model by that name.
  bool is_called(std::string reported) const;
};

// Takes a name such as h100, "RTX 4090" or A100-40GB, or a size such as 24GB. Anything else is a ConfigError that
// lists the known cards.
Card find_card(const std::string& name);

}  // namespace finetune
