#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "data/dataset.h"
#include "data/encode/encoder.h"
#include "data/notices.h"
#include "data/read/sources.h"

namespace finetune {

// A hash of all that shapes the splits and the notices about them: files, settings, tokenizer and this program.
std::string cache_key(const Recipe& recipe, const std::vector<Source>& sources);

// One dataset's place in the cache of tokenised data. It is locked while this lives, so of the ranks that start
// together one tokenises and the others wait and map the result. A cache that cannot be written costs only time.
class CacheEntry {
 public:
  static constexpr int64_t kDefaultLimit = int64_t{20} << 30;

  // `key` is a hash of all that shapes the data. The least recently used entries go when all pass `limit` bytes.
  CacheEntry(const fs::path& folder, const std::string& key, int64_t limit = kDefaultLimit);

  // Maps the entry and repeats its notices. No value if it is absent or damaged.
  std::optional<Splits> load(Notices& notices) const;
  // Returns the same data, mapped if it could be stored.
  Splits store(const Splits& splits, const Notices& notices) const;

 private:
  void make_room(int64_t bytes) const;

  fs::path path_;
  int64_t limit_;
  std::optional<FileLock> lock_;
};

}  // namespace finetune
