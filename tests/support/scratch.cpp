#include "support/scratch.h"

#include <cstdlib>
#include <fstream>

#include "base/error.h"

namespace finetune::testing {

Scratch::Scratch() {
  std::string pattern = fs::temp_directory_path() / "finetune-test-XXXXXX";
  ensure(mkdtemp(pattern.data()) != nullptr, "a temporary folder can be made");
  path_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path Scratch::write(const fs::path& name, std::string_view content) const {
  fs::path file = path_ / name;
  make_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << content;
  return file;
}

fs::path source_directory() { return FINETUNE_SOURCE_DIR; }

}  // namespace finetune::testing
