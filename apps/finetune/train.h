#pragma once

#include "options.h"
#include "train/train.h"

namespace finetune {

// One rank's training, and then on rank 0 the merged model and the sample answers, if the config asks for them.
// With --mlflow, the run is tracked throughout.
TrainResult train_and_finish(TrainRequest request, const Options& options, const World& world, BaseCache& bases);

}  // namespace finetune
