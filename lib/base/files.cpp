#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "base/strings.h"

namespace finetune {
namespace {

std::string last_system_error() { return std::generic_category().message(errno); }

[[noreturn]] void fail_to_read(const fs::path& path) {
  throw InputError("{}: cannot read: {}. Check the path and its permissions.", path.string(), last_system_error());
}

[[noreturn]] void fail_to_write(const fs::path& path) {
  const bool full = errno == ENOSPC || errno == EDQUOT || errno == EFBIG;
  throw MachineError("{}: cannot write: {}. {}", path.string(), last_system_error(),
                     full ? "Free some disk space, or write elsewhere." : "Check the folder and its permissions.");
}

Descriptor open_to_read(const fs::path& path) {
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) fail_to_read(path);
  return file;
}

Descriptor open_to_write(const fs::path& path, int flags) {
  Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666));
  if (!file) fail_to_write(path);
  return file;
}

void write_all(const Descriptor& file, std::string_view content, const fs::path& path) {
  while (!content.empty()) {
    const ssize_t written = write(file.get(), content.data(), content.size());
    if (written < 0 && errno != EINTR) fail_to_write(path);
    if (written > 0) content.remove_prefix(written);
  }
}

void advise(std::string_view part, int advice) {
  const auto into_page = reinterpret_cast<uintptr_t>(part.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<char*>(part.data()) - into_page, part.size() + into_page, advice);
}

}  // namespace

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  return *this;
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

std::string read_file(const fs::path& path, size_t most_mib, std::string_view kind) {
  const Descriptor file = open_to_read(path);
  std::string content;
  std::array<char, 1 << 16> block{};
  for (ssize_t size = 0; (size = read(file.get(), block.data(), block.size())) != 0;) {
    if (size < 0 && errno != EINTR) fail_to_read(path);
    if (size > 0) content.append(block.data(), size);
    if (content.size() > most_mib * kMiB)  // counted as it is read, since a pipe has no size
      throw InputError("{}: larger than {} MiB, the most for {}. Check that this is the right file.", path.string(),
                       most_mib, kind);
  }
  return content;
}

MappedFile::MappedFile(const fs::path& path) {
  const Descriptor file = open_to_read(path);
  struct stat status {};
  if (fstat(file.get(), &status) != 0) fail_to_read(path);
  if (status.st_size == 0) return;
  void* start = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (start == MAP_FAILED) fail_to_read(path);
  bytes_ = {static_cast<const char*>(start), static_cast<size_t>(status.st_size)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::prefetch(std::string_view part) { advise(part, MADV_WILLNEED); }
void MappedFile::release(std::string_view part) { advise(part, MADV_DONTNEED); }

void make_directories(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  errno = error.value();
  if (error) fail_to_write(path);
}

void make_private_directory(const fs::path& path) {
  make_directories(path);
  if (chmod(path.c_str(), S_IRWXU) != 0) fail_to_write(path);
}

void write_file_parts(const fs::path& path, const std::vector<std::string_view>& parts) {
  const fs::path aside = fmt::format("{}.{}.partial", path.string(), gettid());
  try {
    const Descriptor file = open_to_write(aside, O_TRUNC);
    for (const std::string_view part : parts) write_all(file, part, path);
    if (fsync(file.get()) != 0) fail_to_write(path);
    rename_durably(aside, path);
  } catch (...) {
    unlink(aside.c_str());
    throw;
  }
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) fail_to_write(to);
  const Descriptor folder(open(fs::absolute(to).parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) fsync(folder.get());  // some network file systems cannot sync a folder
}

AppendedFile::AppendedFile(fs::path path) : path_(std::move(path)), file_(open_to_write(path_, O_APPEND)) {}

void AppendedFile::append(std::string_view content) { write_all(file_, content, path_); }

void AppendedFile::sync() {
  if (fsync(file_.get()) != 0) fail_to_write(path_);
}

FileLock FileLock::acquire(const fs::path& path) {
  Descriptor file = open_to_write(path, 0);
  while (flock(file.get(), LOCK_EX) != 0) {
    if (errno != EINTR) fail_to_write(path);
  }
  return FileLock(std::move(file));
}

std::optional<FileLock> FileLock::try_acquire(const fs::path& path) {
  Descriptor file = open_to_write(path, 0);
  if (flock(file.get(), LOCK_EX | LOCK_NB) == 0) return FileLock(std::move(file));
  if (errno != EWOULDBLOCK) fail_to_write(path);
  return std::nullopt;
}

fs::path cache_directory() {
  const fs::path parent = environment("XDG_CACHE_HOME").value_or(environment("HOME").value_or(".") + "/.cache");
  fs::path folder = environment("FINETUNE_CACHE").value_or(parent / "finetune");
  std::error_code unwritable;  // reported later, by the first write
  if (fs::create_directories(folder, unwritable)) fs::permissions(folder, fs::perms::owner_all, unwritable);
  return folder;
}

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

// rename() cannot replace a folder, so an old folder is moved to `aside_`, which the destructor removes.
void Staged::commit() {
  if (!fs::exists(fs::symlink_status(target_)) || !(fs::is_directory(target_) || fs::is_directory(aside_)))
    return rename_durably(aside_, target_);
  const fs::path old = fs::path(aside_).replace_extension(".old");
  rename_durably(target_, old);
  rename_durably(aside_, target_);
  aside_ = old;
}

void overwrite_start(const fs::path& path, std::string_view bytes) {
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  if (file && pwrite(file.get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes) && fsync(file.get()) == 0) return;
  throw MachineError("{}: cannot write: {}. Check the disk.", path.string(), last_system_error());
}

}  // namespace finetune
