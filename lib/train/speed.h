#pragma once

#include "train/job.h"

// A run records its device's speed in the cache, and later plans scale that speed by their own arithmetic.
namespace finetune {

// A GPU's name, or this machine's CPU with its threads.
std::string device_name(const Machine& machine);

// `seconds` were spent in the run's first `steps` steps.
void record_speed(const Job& job, const Plan& plan, const GlobalBatch& size, const std::string& device, int64_t steps,
                  double seconds);

struct DurationForecast {
  double seconds;  // for the steps, and for the evaluations' losses
  std::string description;
};

// Nothing unless a model of a similar size has been trained in the same way, on a device whose name `matches`.
std::optional<DurationForecast> forecast_duration(const Job& job, const Plan& plan, const GlobalBatch& size,
                                                  const std::function<bool(const std::string&)>& matches);

}  // namespace finetune
