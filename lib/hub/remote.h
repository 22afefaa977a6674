#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "hub/http.h"
#include "hub/names.h"

namespace finetune::hub {

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;
  int64_t size = 0;
};

struct Listing {
  std::string commit;
  std::vector<std::string> files;
};

// One repository on the hub. Passing faults are retried; what the hub refuses is an InputError, and a hub that cannot
// be reached or understood is a MachineError. Commits and etags that it returns are safe as file names.
class Remote {
 public:
  // With a usable copy in the cache, the first request is tried only once.
  Remote(const Settings& settings, Repo repo, bool has_fallback);

  // Nothing if the revision has no such file.
  std::optional<RemoteFile> describe(const std::string& revision, const std::string& name);
  Listing list(const std::string& revision);
  // Continues an earlier download. The path appears only once size and checksum are right.
  void download(const RemoteFile& file, const fs::path& path);

  // Whether any request has succeeded.
  bool answered() const { return answered_; }

 private:
  std::string file_path(const std::string& revision, const std::string& name) const;
  Response get_listing(const std::string& path, std::string& body);
  std::vector<std::string> list_tree(const std::string& commit);
  [[noreturn]] void fail_to_list() const;
  void download_rest(const RemoteFile& file, const fs::path& partial);
  // Tries are counted afresh whenever `progress` reaches a new height.
  void retry(const std::string& what, const std::function<void()>& attempt,
             const std::function<int64_t()>& progress = nullptr);
  [[noreturn]] void fail(const Response& response) const;

  Http http_;
  Repo repo_;
  bool has_fallback_;
  bool answered_ = false;
};

}  // namespace finetune::hub
