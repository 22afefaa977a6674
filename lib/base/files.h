#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace finetune {

// A file that cannot be read is an InputError; a file that cannot be written is a MachineError.

namespace fs = std::filesystem;

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

constexpr size_t kMiB = size_t{1} << 20;

// Refuses a file of more than `most_mib`, without reading the rest. `kind` says what was expected: "a chat template".
std::string read_file(const fs::path& path, size_t most_mib = SIZE_MAX / kMiB, std::string_view kind = "a file");

// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }
  // Hints to the kernel, to read a part of bytes() ahead or to drop the part from this process's resident memory.
  static void prefetch(std::string_view part);
  static void release(std::string_view part);

 private:
  std::string_view bytes_;
};

void make_directories(const fs::path& path);
// Also sets the mode to 0700. A directory that another user owns is a MachineError.
void make_private_directory(const fs::path& path);

// Atomic: writes a temporary file, syncs and renames, so the path holds either the old content or all of the new.
void write_file_parts(const fs::path& path, const std::vector<std::string_view>& parts);
inline void write_file(const fs::path& path, std::string_view content) { write_file_parts(path, {content}); }

// Renames and makes the new name durable.
void rename_durably(const fs::path& from, const fs::path& to);

// An append-only file, without buffering.
class AppendedFile {
 public:
  explicit AppendedFile(fs::path path);
  void append(std::string_view content);
  void sync();

 private:
  fs::path path_;
  Descriptor file_;
};

// An exclusive flock, which the kernel releases however the process ends.
class FileLock {
 public:
  static FileLock acquire(const fs::path& path);
  static std::optional<FileLock> try_acquire(const fs::path& path);

 private:
  explicit FileLock(Descriptor file) : file_(std::move(file)) {}
  Descriptor file_;
};

// Where downloads and derived data are kept: $FINETUNE_CACHE, else finetune under the XDG cache.
// A missing folder is created with mode 0700.
fs::path cache_directory();

// A file or folder that is written under a temporary name, and appears at `target` whole or not at all.
class Staged {
 public:
  explicit Staged(const fs::path& target);
  Staged(const Staged&) = delete;
  Staged& operator=(const Staged&) = delete;
  ~Staged();

  // Where to write. The path does not exist yet.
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
