#pragma once

#include "train/job.h"
#include "weights/weight_files.h"

namespace finetune {

// The special tokens in the training rows whose embeddings pretraining seems never to have used, and which the adapter
// does not train. LoRA alone could teach the model neither to tell them apart nor to stop on one. If the adapter cannot
// take their rows, that is a ConfigError.
std::vector<int64_t> find_untrained_tokens(const Job& job, const WeightFiles& files);

}  // namespace finetune
