#include "base/staging.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"

namespace finetune {

Staged::Staged(const fs::path& target) : target_(fs::absolute(target).lexically_normal()) {
  if (!target_.has_filename()) target_ = target_.parent_path();
  aside_ = fmt::format("{}.{}.partial", target_.string(), getpid());
  make_directories(target_.parent_path());
  fs::remove_all(aside_);
}

Staged::~Staged() {
  std::error_code ignored;
  fs::remove_all(aside_, ignored);
}

// Afterwards the old content, if any, is what lies aside.
void Staged::commit() {
  if (!fs::exists(fs::symlink_status(target_)) || !(fs::is_directory(target_) || fs::is_directory(aside_))) {
    return rename_durably(aside_, target_);
  }
  const fs::path old = fs::path(aside_).replace_extension(".old");
  rename_durably(target_, old);
  rename_durably(aside_, target_);
  aside_ = old;
}

void overwrite_start(const fs::path& path, std::string_view bytes) {
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  if (file && pwrite(file.get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes) && fsync(file.get()) == 0) return;
  throw MachineError("{}: cannot write: {}. Check the disk.", path.string(), std::generic_category().message(errno));
}

}  // namespace finetune
