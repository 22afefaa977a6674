#pragma once

#include "base/files.h"

namespace finetune {

// A file or folder that is written aside, and appears at its path whole or not at all.
class Staged {
 public:
  explicit Staged(const fs::path& target);
  Staged(const Staged&) = delete;
  Staged& operator=(const Staged&) = delete;
  ~Staged();

  // Where to write. Nothing is there yet.
  const fs::path& path() const { return aside_; }
  // Replaces whatever is at the target.
  void commit();

 private:
  fs::path target_;
  fs::path aside_;
};

// For a header that is known only at the end. Syncs the file.
void overwrite_start(const fs::path& path, std::string_view bytes);

}  // namespace finetune
