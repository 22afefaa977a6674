#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace finetune::hub {

struct Subset {
  std::string name;
  bool is_default = false;
  std::vector<std::string> patterns;  // of its files, over all splits
};

// The `configs` in the YAML at the top of a dataset's README.md. Empty if it has none.
std::vector<Subset> read_subsets(const fs::path& card);

}  // namespace finetune::hub
