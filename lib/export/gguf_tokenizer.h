#pragma once

#include "export/gguf_file.h"

namespace finetune {

// The run's vocabulary, special tokens and chat template. A tokenizer that llama.cpp has no name for is refused.
void add_tokenizer(GgufFile& file, const TrainedRun& run);

}  // namespace finetune
