#pragma once

#include "options.h"
#include "train/train.h"

namespace finetune {

// One rank's training, and then on rank 0 what the config asks for after it: sample answers, and the merged model.
// With --mlflow, all of it is tracked.
TrainResult train_and_finish(TrainRequest request, const Options& options, const World& world, BaseCache& bases);

}  // namespace finetune
