#pragma once

#include <optional>

#include "base/files.h"

// The cache's folder of pictures' features, and of the pictures that were found inside data files. From a process's
// first use of the folder until its end, no file that the process touches is evicted, by any process.
namespace finetune::picture_cache {

// Where the file of that name is. The folder is made on first use.
fs::path path_of(const std::string& name);
// Marks the file as used. No value if it is absent; otherwise its size.
std::optional<int64_t> touch(const fs::path& file);

// The most that the folder should hold: `limit`, or less where that would take over half of the disk's free space.
// 0 if the folder cannot be written.
int64_t capacity(int64_t limit);
// Evicts the least recently used files, until at most `bytes` are left or the rest are in use. Returns what is left.
int64_t shrink_to(int64_t bytes);

// A table holds a reference in place of a picture's bytes: this prefix and a hash.
constexpr std::string_view kReference = "picture-sha256:";
std::string store_picture(std::string_view bytes);
// No value unless the text is such a reference.
std::optional<fs::path> stored_picture(std::string_view reference);

}  // namespace finetune::picture_cache
