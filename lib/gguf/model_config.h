#pragma once

#include "arch/family.h"

namespace finetune {

// The model_type and family that read a file of that general.architecture. An unknown one is refused by name.
const std::pair<const std::string, Family>& family_of_gguf(const GgufHeader& file, const std::string& architecture);

// The model's config.json, without its tokens and its quantisation. Takes all of the architecture's keys.
Json read_gguf_config(GgufHeader& file, const std::string& model_type, const Family& family);

}  // namespace finetune
