#include "train/run_directory.h"

#include <chrono>
#include <thread>

#include "base/error.h"

namespace finetune {
namespace {

constexpr const char* kLockFile = ".lock";

// A run that was killed a moment ago may still hold it.
std::optional<FileLock> lock_soon(const fs::path& path) {
  std::optional<FileLock> lock = FileLock::try_acquire(path);
  for (int attempt = 0; !lock && attempt < 20; ++attempt) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    lock = FileLock::try_acquire(path);
  }
  return lock;
}

// What a kill during a write left aside.
void remove_partial_files(const fs::path& folder) {
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder, absent)) {
    if (entry.path().extension() == ".partial") fs::remove_all(entry.path());
  }
}

}  // namespace

fs::path RunDirectory::make_new(const fs::path& parent, const std::string& name) {
  make_directories((parent / name).parent_path());
  for (int64_t suffix = -1;; ++suffix) {
    const fs::path path = parent / (suffix < 0 ? name : fmt::format("{}_{}", name, suffix));
    std::error_code error;
    if (fs::create_directory(path, error)) return path;
    if (error && error != std::errc::file_exists) {
      throw MachineError("{}: cannot make it: {}. Choose another --output_directory.", path.string(), error.message());
    }
  }
}

void RunDirectory::remove_if_unused(const fs::path& path) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(path, ignored)) {
    if (entry.path().filename() != kLockFile) return;
  }
  fs::remove(path / kLockFile, ignored);
  fs::remove(path, ignored);
}

RunDirectory::RunDirectory(const fs::path& path, bool resume, bool merges)
    : path_(fs::weakly_canonical(fs::absolute(path))), merges_(merges) {
  make_directories(path_);
  lock_ = lock_soon(path_ / kLockFile);
  if (!lock_) {
    throw ConfigError("{}: another run is writing there. Wait for it, or choose another --run_directory.",
                      path_.string());
  }
  if (!resume && (fs::exists(description()) || fs::exists(path_ / "model"))) {
    throw ConfigError("{}: it already holds a run. Pass --resume to continue that, or choose another --run_directory.",
                      path_.string());
  }
  if (!fs::exists(description())) return;
  for (const fs::path& folder : {path_, path_ / "model", adapter(), checkpoints()}) remove_partial_files(folder);
}

}  // namespace finetune
