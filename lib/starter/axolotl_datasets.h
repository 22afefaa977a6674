#pragma once

#include "starter/translation.h"

namespace finetune {

// The entries of one of Axolotl's lists of datasets. `split` is what an entry means if it names none.
std::vector<Translation::Dataset> axolotl_datasets(Translation& theirs, const std::string& list,
                                                   const std::string& split);

}  // namespace finetune
