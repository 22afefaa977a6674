#pragma once

#include "data/encode/encoder.h"
#include "data/read/sources.h"

namespace finetune {

// A hash of everything that affects the splits and their notices: files, settings, tokenizer and this program.
std::string cache_key(const Recipe& recipe, const std::vector<Source>& sources);

// One dataset's entry in the cache of tokenised data. The object holds a lock, so among ranks that start together one
// tokenises, and the others wait and map the result. A cache that cannot be written is not an error.
class CacheEntry {
 public:
  static constexpr int64_t kDefaultLimit = int64_t{20} << 30;

  // `key` comes from cache_key. The least recently used entries are removed when the cache exceeds `limit` bytes.
  CacheEntry(const fs::path& folder, const std::string& key, int64_t limit = kDefaultLimit);

  // Maps the entry, repeats its notices and adds its pictures. No value if the entry is absent or damaged, or a
  // picture has changed.
  std::optional<Splits> load(Notices& notices, PictureSet& pictures) const;
  // Returns the same data, memory-mapped if it could be stored.
  Splits store(const Splits& splits, const Notices& notices, const Pictures& pictures = {}) const;

 private:
  void evict_for(int64_t bytes) const;

  fs::path path_;
  int64_t limit_;
  std::optional<FileLock> lock_;
};

}  // namespace finetune
