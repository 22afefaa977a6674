#include "hub/remote.h"

#include <algorithm>
#include <chrono>
#include <set>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/strings.h"
#include "hub/checksum.h"

namespace finetune::hub {
namespace {

constexpr int kTries = 6;
constexpr double kFirstWaitSeconds = 0.125;  // doubles with each try
constexpr double kLongestWaitSeconds = 301;  // the hub counts requests in windows of five minutes
constexpr size_t kLongestListing = 256 << 20;
constexpr size_t kSurelyAllSiblings = 1000;  // the hub cuts only longer lists short

int64_t size_or_zero(const fs::path& path) {
  std::error_code error;
  const auto size = fs::file_size(path, error);
  return error ? 0 : static_cast<int64_t>(size);
}

void discard(const fs::path& path) {
  std::error_code ignored;
  fs::remove(path, ignored);
}

std::string etag_of(const Response& response) {
  std::string etag = response.header(response.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

bool says_no_such_file(const Response& response) {
  const std::string code = response.header("x-error-code");
  return response.status == 404 && response.from_hub && (code == "EntryNotFound" || code.empty());
}

std::optional<Listing> parse_listing(const std::string& text) {
  try {
    const Json info = Json::parse(text);
    Listing listing{info.at("sha").get<std::string>()};
    for (const Json& file : info.value("siblings", Json::array()))
      listing.files.push_back(file.at("rfilename").get<std::string>());
    return is_commit(listing.commit) ? std::optional(listing) : std::nullopt;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

// Retry-After, or the seconds until the window ends in `RateLimit: "api";r=0;t=55`.
std::optional<double> requested_wait(const Response& response) {
  if (const auto seconds = response.number("retry-after"); seconds || response.status != 429) return seconds;
  for (const std::string& field : split(response.header("ratelimit"), ';')) {
    if (trim(field).starts_with("t="))
      return std::max(std::strtod(field.c_str() + field.find('=') + 1, nullptr), 0.0) + 1;
  }
  return std::nullopt;
}

// The query of `Link: <URL?QUERY>; rel="next"`. The rest of that address is not needed, and so not trusted.
std::optional<std::string> next_page(const Response& response) {
  const std::string links = response.header("link");
  const size_t relation = links.find("rel=\"next\"");
  const size_t start = links.find('?', links.rfind('<', relation));
  if (relation == std::string::npos || start > relation) return std::nullopt;
  return links.substr(start, links.find('>', start) - start);
}

}  // namespace

Remote::Remote(const Settings& settings, Repo repo, bool has_fallback)
    : http_(settings), repo_(std::move(repo)), has_fallback_(has_fallback) {}

std::string Remote::file_path(const std::string& revision, const std::string& name) const {
  return fmt::format("/{}{}/resolve/{}/{}", repo_.kind == RepoKind::Dataset ? "datasets/" : "", repo_.id,
                     url_encode(revision), url_encode(name, "/"));
}

std::optional<RemoteFile> Remote::describe(const std::string& revision, const std::string& name) {
  Response response;
  retry(name, [&] {
    response = http_.head(file_path(revision, name));
    if (!response.succeeded() && !response.redirects() && !says_no_such_file(response)) fail(response);
  });
  if (says_no_such_file(response)) return std::nullopt;

  const auto size = response.number(response.headers.contains("x-linked-size") ? "x-linked-size" : "content-length");
  RemoteFile file{name, response.header("x-repo-commit"), etag_of(response), size.value_or(0)};
  if (!size || !is_commit(file.commit) || !is_etag(file.etag)) {
    throw MachineError("{}: {} gave no valid commit, etag and size for {}. Check HF_ENDPOINT and the proxy.", repo_.id,
                       http_.host(), name);
  }
  if (is_commit(revision) && file.commit != revision) {
    throw MachineError("{}: {} offers {} from commit {}, not from {}. Check HF_ENDPOINT.", repo_.id, http_.host(), name,
                       file.commit, revision);
  }
  answered_ = true;
  return file;
}

Response Remote::get_listing(const std::string& path, std::string& body) {
  Response response;
  retry("the list of files", [&] {
    body.clear();
    response = http_.get(path, 0, [&](const Response&, std::string_view bytes) {
      if (body.append(bytes).size() > kLongestListing) throw PassingFault("the answer does not end");
    });
    if (!response.succeeded()) fail(response);
  });
  return response;
}

void Remote::fail_to_list() const {
  throw MachineError("{}: {} gave no valid list of files. Check HF_ENDPOINT and the proxy.", repo_.id, http_.host());
}

std::vector<std::string> Remote::list_tree(const std::string& commit) try {
  std::vector<std::string> files;
  std::set<std::string> asked;
  for (std::optional<std::string> query = "?recursive=true"; query;) {
    std::string body;
    if (!asked.insert(*query).second) fail_to_list();
    query = next_page(get_listing(fmt::format("/api/{}s/{}/tree/{}{}", repo_.noun(), repo_.id, commit, *query), body));
    const Json page = Json::parse(body);
    for (const Json& entry : page.get_ref<const Json::array_t&>()) {
      if (entry.at("type") == "file") files.push_back(entry.at("path").get<std::string>());
    }
  }
  return files;
} catch (const Json::exception&) {
  fail_to_list();
}

// The description of a large repository leaves files out, so its tree is read, page by page. Some mirrors serve none.
Listing Remote::list(const std::string& revision) {
  std::string body;
  get_listing(fmt::format("/api/{}s/{}/revision/{}", repo_.noun(), repo_.id, url_encode(revision)), body);
  std::optional<Listing> listing = parse_listing(body);
  if (!listing || (is_commit(revision) && listing->commit != revision)) fail_to_list();
  answered_ = true;
  try {
    listing->files = list_tree(listing->commit);
  } catch (const Error&) {
    if (listing->files.empty() || listing->files.size() >= kSurelyAllSiblings) throw;
  }
  return *listing;
}

void Remote::download(const RemoteFile& file, const fs::path& path) {
  const fs::path partial = path.string() + ".incomplete";
  make_directories(path.parent_path());
  // A second wrong copy would not be chance, and each may be gigabytes.
  for (int copy = 0; copy < 2; ++copy) {
    retry(
        file.name, [&] { download_rest(file, partial); }, [&] { return size_or_zero(partial); });
    if (matches_etag(partial, file.etag)) {
      rename_durably(partial, path);
      return;
    }
    discard(partial);
    log::warning("{}: {} arrived with the wrong checksum, and was discarded.", repo_.id, file.name);
  }
  throw MachineError("{}: {} does not match its checksum after two downloads from {}. Check the proxy or the mirror.",
                     repo_.id, file.name, http_.host());
}

void Remote::download_rest(const RemoteFile& file, const fs::path& partial) {
  if (size_or_zero(partial) > file.size) discard(partial);
  int64_t done = size_or_zero(partial);
  AppendedFile output(partial);
  std::optional<ProgressBar> bar;
  const std::string total = format_bytes(file.size);

  const auto on_bytes = [&](const Response& response, std::string_view bytes) {
    if (!bar) {
      const bool continues = response.header("content-range").starts_with(fmt::format("bytes {}-", done));
      if (!continues) {
        discard(partial);
        if (response.status == 206) throw PassingFault("the server sent another part than was asked for");
        output = AppendedFile(partial);
        done = 0;
      }
      bar.emplace("Downloading " + file.name, file.size, done);
    }
    if (done + std::ssize(bytes) > file.size) {
      discard(partial);
      throw PassingFault(fmt::format("the server sent more than the file's {} bytes", file.size));
    }
    output.append(bytes);
    done += std::ssize(bytes);
    bar->update(done, fmt::format("{} of {}", format_bytes(done), total));
  };

  if (done < file.size) {
    const Response response = http_.get(file_path(file.commit, file.name), done, on_bytes);
    if (response.status == 416) discard(partial);  // the range was refused
    if (!response.succeeded()) fail(response);
  }
  if (done < file.size) throw PassingFault(fmt::format("only {} of {} bytes arrived", done, file.size));
  output.sync();
}

void Remote::retry(const std::string& what, const std::function<void()>& attempt,
                   const std::function<int64_t()>& progress) {
  int64_t furthest = progress ? progress() : 0;
  for (int failures = 0;; ++failures) {
    try {
      attempt();
      return;
    } catch (const PassingFault& fault) {
      if (progress && progress() > furthest) {
        furthest = progress();
        failures = 0;
      }
      if (failures + 1 == kTries || (has_fallback_ && !answered_)) {
        throw MachineError("{}: cannot get {} from {}: {}. Check the network and the proxy settings, then run again.",
                           repo_.id, what, http_.host(), fault.what());
      }
      const double wait =
          std::min(fault.wait_seconds.value_or(kFirstWaitSeconds * (1 << failures)), kLongestWaitSeconds);
      log::note("{}: {}: {}. Trying again in {:.1f} s.", repo_.id, what, fault.what(), wait);
      std::this_thread::sleep_for(std::chrono::duration<double>(wait));
    }
  }
}

void Remote::fail(const Response& response) const {
  const long status = response.status;
  const std::string code = response.header("x-error-code");
  const std::string message = http_.without_token(response.header("x-error-message"));
  const std::string answer = fmt::format("HTTP {}{}{}", status, message.empty() ? "" : ", ", utf8_prefix(message, 300));
  if (!response.from_hub || status == 408 || status == 416 || status == 429 || status >= 500) {
    throw PassingFault(answer, requested_wait(response));
  }
  if (status == 401 && http_.has_token() && (http_.token_expired() || message.find("expired") != std::string::npos)) {
    throw InputError(
        "{}: {} rejects the token, which has expired. Run `hf auth login --force`, or set HF_TOKEN to a new one.",
        repo_.id, http_.host());
  }
  if (code == "GatedRepo") {
    throw InputError("{} is a gated {}. Ask for access at https://huggingface.co/{}{}, and {}.", repo_.id, repo_.noun(),
                     repo_.kind == RepoKind::Dataset ? "datasets/" : "", repo_.id,
                     http_.has_token() ? "check that the token (HF_TOKEN) is that account's and may read gated ones"
                                       : "set HF_TOKEN to a token from https://huggingface.co/settings/tokens");
  }
  if (status == 401 && http_.has_token() && message.starts_with("Invalid credentials")) {
    throw InputError("{}: {} rejects the token. Set HF_TOKEN to a new one from https://huggingface.co/settings/tokens.",
                     repo_.id, http_.host());
  }
  if (code == "RevisionNotFound") {
    throw InputError("{} has no branch, tag or commit '{}'. Check the revision.", repo_.id, repo_.revision);
  }
  if (status == 401 || status == 404) {
    throw InputError("{}: {} has no such {}, or it is private. Check the name; for a private one, {}.", repo_.id,
                     http_.host(), repo_.noun(), http_.has_token() ? "use a token that may read it" : "set HF_TOKEN");
  }
  if (status == 403) {
    throw InputError("{}: {} refuses access ({}). Set HF_TOKEN to a token that may read this {}.", repo_.id,
                     http_.host(), answer, repo_.noun());
  }
  throw MachineError("{}: {} answered {}. Check HF_ENDPOINT and the proxy.", repo_.id, http_.host(), answer);
}

}  // namespace finetune::hub
