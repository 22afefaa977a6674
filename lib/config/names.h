#pragma once

#include <string>

#include "config/config.h"

// How a config spells these values.
namespace finetune {

std::string name_of(TrainerType type);
std::string name_of(Precision precision);
std::string name_of(Recompute recompute);
std::string name_of(BackendType backend);
std::string name_of(QuantType type);

// "nf4", "fp4", "int8" or "not quantised".
std::string describe_quantization(const std::optional<QuantizationConfig>& quantization);

}  // namespace finetune
