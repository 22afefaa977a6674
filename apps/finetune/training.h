#pragma once

#include "options.h"
#include "train/train.h"

namespace finetune {

// One rank's training, and then on rank 0 what the config asks for after it: sample answers, and the merged model.
TrainResult train_and_finish(const TrainRequest& request, const World& world, BaseCache& bases);

}  // namespace finetune
