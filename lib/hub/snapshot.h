#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "hub/names.h"

namespace finetune::hub {

// The files of one commit of a repository. The first look-up that succeeds fixes the commit.
class Snapshot {
 public:
  Snapshot() = default;
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;
  virtual ~Snapshot() = default;

  // Brings the file into folder(). False if there is none.
  virtual bool fetch(const std::string& file) = 0;
  virtual bool exists(const std::string& file) = 0;
  virtual std::vector<std::string> list() = 0;

  virtual std::string commit() const = 0;
  virtual fs::path folder() const = 0;
};

// Calls `gather`, which fetches what it needs and throws an InputError if that is not all there. It runs on the cache
// alone first, and then with the hub unless the cache settles the matter. If the hub gives no answer, the run on the
// cache stands. So `gather` must store its result only once it has succeeded.
void with_snapshot(const Repo& repo, const std::function<void(Snapshot&)>& gather);

}  // namespace finetune::hub
