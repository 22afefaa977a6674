#pragma once

#include "engine/plan.h"
#include "train/job.h"

namespace finetune {

// For a request that does not fit: plans the job again with other settings, and names the smallest change that fits.
std::string advise(const Job& job, const PlanRequest& request);

}  // namespace finetune
