#pragma once

#include <string>
#include <vector>

#include "data/encode/encoder.h"
#include "data/read/sources.h"

namespace finetune {

// A hash of all that shapes the splits and the notices about them: files, settings, tokenizer and this program.
std::string cache_key(const Recipe& recipe, const std::vector<Source>& sources);

}  // namespace finetune
