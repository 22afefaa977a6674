#pragma once

#include "engine/plan.h"

namespace finetune {

// Each stage's layers, shards and memory limit, before anything else is planned.
std::vector<Stage> split_into_stages(const PlanRequest& request);

}  // namespace finetune
