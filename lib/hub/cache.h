#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "hub/names.h"

namespace finetune::hub {

// One repository's part of the Hugging Face cache:
//   refs/<revision>            a commit
//   blobs/<etag>               a file's content
//   snapshots/<commit>/<file>  a link to its blob
//   .no_exist/<commit>/<file>  says that the commit has no such file
//   trees/<commit>.json        huggingface_hub's list of the commit's files, which we only read
//   names/<commit>.json        our own list, of names alone
class RepoCache {
 public:
  RepoCache(const fs::path& root, const Repo& repo);

  std::optional<std::string> commit_of(const std::string& revision) const;
  fs::path snapshot(const std::string& commit) const { return below("snapshots", commit); }
  bool has(const std::string& commit, const std::string& file) const;
  bool known_absent(const std::string& commit, const std::string& file) const;
  std::optional<std::vector<std::string>> listing(const std::string& commit) const;

  // These only save requests later, so a read-only cache is no error.
  void remember_revision(const std::string& revision, const std::string& commit) const;
  void remember_absent(const std::string& commit, const std::string& file) const;
  void remember_listing(const std::string& commit, const std::vector<std::string>& files) const;

  // Waits for any other process that is downloading the blob. `label` names it meanwhile.
  FileLock lock(const std::string& etag, const std::string& label) const;
  fs::path blob(const std::string& etag) const { return below("blobs", etag); }
  void link(const std::string& commit, const std::string& file, const std::string& etag) const;

 private:
  fs::path below(const char* part, const std::string& name) const;

  fs::path folder_;
  fs::path locks_;
};

}  // namespace finetune::hub
