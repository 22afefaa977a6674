#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace finetune::hub {

struct FilePattern {
  std::string glob;
  std::string split;  // empty if the card names none
};

struct Subset {
  std::string name;
  bool is_default = false;
  std::vector<FilePattern> patterns;
};

// The `configs` in the YAML at the top of a dataset's README.md. Empty if it has none.
std::vector<Subset> read_subsets(const fs::path& card);

}  // namespace finetune::hub
