#pragma once

#include <string_view>

#include "base/files.h"

namespace finetune::testing {

// A temporary folder, removed with all that it holds.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  const fs::path& path() const { return path_; }
  fs::path write(const fs::path& name, std::string_view content) const;

 private:
  fs::path path_;
};

// The root of the checkout.
fs::path source_directory();

}  // namespace finetune::testing
