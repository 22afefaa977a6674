#include "data/picture_cache.h"

#include <unistd.h>

#include <algorithm>
#include <random>

#include "base/error.h"
#include "base/sha256.h"

namespace finetune::picture_cache {
namespace {

using FileTime = fs::file_time_type;

// A locked file, whose time is when the process first used the folder. Every file that was touched since is in use.
class Lease {
 public:
  static const Lease& of_process() {
    static const Lease lease;
    return lease;
  }
  const fs::path& folder() const { return folder_; }

  // The start of the oldest lease. Removes the leases of processes that have ended.
  FileTime oldest() const {
    const FileLock no_new_lease = FileLock::acquire(folder_ / "leases.lock");
    FileTime oldest = FileTime::max();
    std::error_code gone;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder_ / "leases", gone)) {
      if (entry.path() != path_ && FileLock::try_acquire(entry.path())) {
        fs::remove(entry.path(), gone);
      } else {
        oldest = std::min(oldest, entry.last_write_time(gone));
      }
    }
    return oldest;
  }

 private:
  Lease() {
    make_private_directory(folder_);
    make_directories(path_.parent_path());
    const FileLock no_eviction = FileLock::acquire(folder_ / "leases.lock");
    lock_ = FileLock::acquire(path_);
  }

  fs::path folder_ = cache_directory() / "pictures";
  fs::path path_ = folder_ / "leases" / fmt::format("{}-{:x}", getpid(), std::random_device()());
  std::optional<FileLock> lock_;
};

struct CachedFile {
  FileTime used;
  int64_t bytes;
  fs::path path;
};

std::vector<CachedFile> cached_files() {
  std::vector<CachedFile> files;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(Lease::of_process().folder(), ignored)) {
    std::error_code gone;
    const auto bytes = static_cast<int64_t>(entry.file_size(gone));
    if (!gone && bytes > 0) files.push_back({entry.last_write_time(gone), bytes, entry.path()});
  }
  return files;
}

int64_t bytes_in(const std::vector<CachedFile>& files) {
  int64_t total = 0;
  for (const CachedFile& file : files) total += file.bytes;
  return total;
}

}  // namespace

fs::path path_of(const std::string& name) { return Lease::of_process().folder() / name; }

std::optional<int64_t> touch(const fs::path& file) {
  std::error_code absent;
  fs::last_write_time(file, FileTime::clock::now(), absent);
  const uintmax_t size = fs::file_size(file, absent);
  return absent ? std::nullopt : std::optional<int64_t>(size);
}

int64_t capacity(int64_t limit) try {
  const auto free = static_cast<int64_t>(fs::space(Lease::of_process().folder()).available);
  return std::min(limit, (bytes_in(cached_files()) + free) / 2);
} catch (const MachineError&) {
  return 0;
}

int64_t shrink_to(int64_t bytes) {
  std::vector<CachedFile> files = cached_files();
  std::ranges::sort(files, {}, &CachedFile::used);
  const FileTime in_use_from = Lease::of_process().oldest();
  int64_t total = bytes_in(files);
  for (const CachedFile& file : files) {
    std::error_code gone;
    if (total <= bytes) break;
    if (fs::last_write_time(file.path, gone) < in_use_from && fs::remove(file.path, gone)) total -= file.bytes;
  }
  return total;
}

std::string store_picture(std::string_view bytes) {
  std::string reference = std::string(kReference) + sha256(bytes);
  const fs::path path = stored_picture(reference).value();
  if (touch(path) != std::ssize(bytes)) write_file(path, bytes);
  return reference;
}

std::optional<fs::path> stored_picture(std::string_view reference) {
  if (!reference.starts_with(kReference)) return std::nullopt;
  reference.remove_prefix(kReference.size());
  if (reference.find_first_not_of("0123456789abcdef") != std::string_view::npos) return std::nullopt;
  return path_of(fmt::format("{}.picture", reference));
}

}  // namespace finetune::picture_cache
