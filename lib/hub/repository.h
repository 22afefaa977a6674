#pragma once

#include <string_view>

#include "hub/http_client.h"
#include "hub/hub.h"

namespace finetune::hub {

// Names come from users and from servers, and become parts of paths and URLs, so each kind has its check.

enum class RepoKind { Model, Dataset };

struct Repo {
  RepoKind kind;
  std::string id;  // org/name
  std::string revision = "main";

  std::string noun() const { return kind == RepoKind::Model ? "model" : "dataset"; }
};

bool is_commit(std::string_view text);
bool is_hexadecimal(std::string_view text, size_t digits);
// Whether the text is one plain file name, such as a blob's.
bool is_etag(std::string_view text);
// Whether the path is relative, and stays below any folder that it is joined to.
bool stays_inside(std::string_view path);

constexpr const char* kPublicEndpoint = "https://huggingface.co";

// What the environment asks for, read as the huggingface_hub library reads it.
struct Settings {
  http::Server server;  // the URL has no trailing slash
  fs::path cache;
  std::optional<fs::path> token_file;  // if the token is from a file, and not from a variable
  bool token_expired = false;          // according to the token's stored login
  std::optional<std::string> offline;  // the name of the variable that forbids downloading
  long lookup_seconds = 0;             // for a whole look-up
  long stall_seconds = 0;              // without a byte, in a download

  static Settings from_environment();
  // The endpoint's host, for messages. An endpoint that is not a URL is a ConfigError.
  std::string host() const;
};

// Exchanges an OAuth token from `hf auth login` that is about to expire, and stores the new token where the
// huggingface_hub library finds it. If the exchange fails, a warning says why, and the old token stays in use.
Settings with_fresh_login(Settings settings);

// False also for a path that cannot be examined.
bool is_file(const fs::path& path);
// Replaces a leading ~ with the home folder.
fs::path expand_home(const std::string& path);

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

// One repository on the hub. Transient faults are retried; a request that the hub refuses is an InputError, and a hub
// that cannot be reached or understood is a MachineError. Returned commits and etags are safe as file names.
class Remote {
 public:
  // With a usable copy in the cache, the first request is tried only once.
  Remote(Settings settings, Repo repo, bool has_fallback);

  // Nothing if the revision has no such file.
  std::optional<RemoteFile> describe(const std::string& revision, const std::string& name);
  Listing list(const std::string& revision);
  // Continues an earlier download. The path appears only once size and checksum are right.
  void download(const RemoteFile& file, const fs::path& path);
  // Some of the file's bytes, which no checksum covers.
  std::string read(const RemoteFile& file, uint64_t offset, uint64_t count);

  // Whether any request has succeeded.
  bool answered() const { return answered_; }

 private:
  std::string file_url(const std::string& revision, const std::string& name) const;
  http::Response follow_redirects(http::Request request);
  http::Response get_listing(const std::string& path);
  std::vector<std::string> list_tree(const std::string& commit);
  [[noreturn]] void fail_to_list() const;
  void download_rest(const RemoteFile& file, const fs::path& partial);
  // Tries are counted afresh whenever the file `partial` grows beyond its largest size so far.
  void retry(const std::string& what, const std::function<void()>& attempt, const fs::path& partial = {});
  [[noreturn]] void fail(const http::Response& response) const;

  Settings settings_;
  std::string host_;
  http::Client client_;
  Repo repo_;
  bool has_fallback_;
  bool answered_ = false;
};

// The files of one commit of a repository, in the repository's folder of the Hugging Face cache:
//   refs/<revision>            a commit
//   blobs/<etag>               a file's content
//   snapshots/<commit>/<file>  a link to the file's blob
//   .no_exist/<commit>/<file>  says that the commit has no such file
//   trees/<commit>.json        huggingface_hub's list of the commit's files, which finetune only reads
//   names/<commit>.json        finetune's own list, of names alone
class Snapshot {
 public:
  // With a `remote`, the first look-up that succeeds fixes the commit. Without, the cache alone gives the commit, and a
  // file that the cache lacks is taken to be absent.
  Snapshot(const fs::path& cache, Repo repo, Remote* remote);

  // Brings the file into folder(). False if the commit has no such file.
  bool fetch(const std::string& file);
  bool exists(const std::string& file);
  bool cached(const std::string& file) const;
  std::vector<std::string> list();
  // As list(), but without the hub the cached files stand in for a list that the cache lacks.
  std::vector<std::string> list_known();
  // For a part of a file, which stays on the hub. A file that the commit lacks is an InputError.
  RemoteFile require(const std::string& file);
  std::string read(const RemoteFile& file, uint64_t offset, uint64_t count) {
    return remote_->read(file, offset, count);
  }

  const std::string& commit() const { return revision_; }
  fs::path folder() const { return below("snapshots", revision_); }
  // The files that were taken to be absent only because the cache lacks them.
  const std::vector<std::string>& doubtful() const { return doubtful_; }
  // Points the cache's ref of the repository's revision at commit().
  void remember_revision() const;

 private:
  fs::path below(const char* part, const std::string& name) const;
  std::string cached_commit() const;
  std::optional<std::vector<std::string>> cached_listing() const;
  std::optional<RemoteFile> describe(const std::string& file);
  void download(const RemoteFile& file);

  Repo repo_;
  Remote* remote_;
  fs::path root_;         // the repository's folder
  std::string revision_;  // the commit, once known
  std::vector<std::string> doubtful_;
};

// Calls `gather`, which fetches the files that it needs and throws an InputError if some are missing. `gather` runs on
// the cache alone first, and then with the hub, unless the cache has a whole copy of a fixed commit. If the hub gives
// no answer, the result from the cache stands. So `gather` must store its result only once it has succeeded. Returns
// the snapshot of the result that stands.
LocalModel with_snapshot(const Repo& repo, const std::function<void(Snapshot&)>& gather);

}  // namespace finetune::hub
