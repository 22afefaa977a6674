#pragma once

#include "engine/placement.h"
#include "model/model.h"

// The first time that a card, a driver, a build and a model's shape meet, the run's kernels are compared with their
// reference implementations. Where there is a choice, the fastest kernel that agrees is kept. The findings are cached.
// If no kernel agrees, a MachineError names the op. All ranks call these functions together; on a CPU they do nothing.
namespace finetune {

// Before the plan, whose memory depends on the method.
void choose_attention(const Placement& place, const TrainerConfig& trainer, ModelSetup& setup);

// Once the model is prepared: one layer of each kind, and the head. Training adds their backward passes and the
// optimizer, and `generates` adds a decoding step and its graph.
void check_layer(const Placement& place, const TrainerConfig& trainer, Model& model, const AdapterLayout& adapter,
                 bool generates);

}  // namespace finetune
