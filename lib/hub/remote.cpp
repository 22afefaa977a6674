#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <set>
#include <thread>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "hub/repository.h"

namespace finetune::hub {
namespace {

using http::Response;
using http::TransientFault;

constexpr int kMaxRedirects = 10;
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

// Pages are released as they are read, so that a shard never sits whole in memory.
std::string digest(const EVP_MD* kind, std::string_view prefix, std::string_view mapped) {
  constexpr size_t kBlock = 8 << 20;
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  ensure(context && EVP_DigestInit_ex(context.get(), kind, nullptr) == 1, "a digest starts");
  EVP_DigestUpdate(context.get(), prefix.data(), prefix.size());
  for (size_t at = 0; at < mapped.size(); at += kBlock) {
    const std::string_view block = mapped.substr(at, kBlock);
    EVP_DigestUpdate(context.get(), block.data(), block.size());
    MappedFile::release(block);
  }
  std::vector<unsigned char> result(EVP_MD_size(kind));
  EVP_DigestFinal_ex(context.get(), result.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(result, ""));
}

// The hub's etag is the SHA-256 of a large file and the SHA-1 of a small file. A mirror's etag may have another form,
// which says nothing of the content and so matches any file.
bool matches_etag(const fs::path& path, const std::string& etag) {
  const MappedFile file(path);
  if (is_hexadecimal(etag, 64)) return digest(EVP_sha256(), "", file.bytes()) == etag;
  if (!is_hexadecimal(etag, 40)) return true;
  const std::string git_header = fmt::format("blob {}{}", file.bytes().size(), '\0');
  return digest(EVP_sha1(), git_header, file.bytes()) == etag || digest(EVP_sha1(), "", file.bytes()) == etag;
}

std::string etag_of(const Response& response) {
  std::string etag = response.header(response.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag");
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

bool says_no_such_file(const Response& response) {
  const std::string code = response.header("x-error-code");
  return response.status == 404 && response.from_server && (code == "EntryNotFound" || code.empty());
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

// The query of `Link: <URL?QUERY>; rel="next"`. The rest of the link is ignored, so that a link cannot lead elsewhere.
std::optional<std::string> next_page(const Response& response) {
  const std::string links = response.header("link");
  const size_t relation = links.find("rel=\"next\"");
  const size_t start = links.find('?', links.rfind('<', relation));
  if (relation == std::string::npos || start > relation) return std::nullopt;
  return links.substr(start, links.find('>', start) - start);
}

}  // namespace

Remote::Remote(Settings settings, Repo repo, bool has_fallback)
    : settings_(std::move(settings)),
      host_(settings_.host()),
      client_(settings_.server),
      repo_(std::move(repo)),
      has_fallback_(has_fallback) {}

std::string Remote::file_url(const std::string& revision, const std::string& name) const {
  std::string path = http::url_encode(name);
  replace_all(path, "%2F", "/");
  return fmt::format("{}/{}{}/resolve/{}/{}", settings_.server.url, repo_.kind == RepoKind::Dataset ? "datasets/" : "",
                     repo_.id, http::url_encode(revision), path);
}

// Keeps the x- headers of the hub's redirects. A HEAD stops at a redirect that describes a file on another host.
Response Remote::follow_redirects(http::Request request) try {
  const bool is_lookup = request.method == "HEAD";
  request.seconds = is_lookup ? settings_.lookup_seconds : 0;
  request.stall_seconds = is_lookup ? 0 : settings_.stall_seconds;
  std::map<std::string, std::string> kept;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    Response response = client_.send(request);
    for (const auto& [name, value] : kept) response.headers[name] = value;
    if (!response.redirects()) return response;
    const auto next = http::parse_url(request.url, response.header("location"));
    if (!next) throw MachineError("{} redirects to something that is not a web address. Check HF_ENDPOINT.", host_);
    const bool leaves_hub = next->origin != http::parse_url(settings_.server.url)->origin;
    if (is_lookup && leaves_hub && response.headers.contains("x-linked-size")) return response;
    for (const char* name : {"x-repo-commit", "x-linked-etag", "x-linked-size"}) {
      if (response.headers.contains(name)) kept[name] = response.header(name);
    }
    request.url = next->text;
  }
  throw MachineError("{} redirects more than {} times. Check HF_ENDPOINT and the proxy.", host_, kMaxRedirects);
} catch (const http::ConnectionFault& fault) {
  if (!fault.untrusted) throw;
  throw MachineError("Cannot trust {}: {}. Set SSL_CERT_FILE to the certificates that your network needs.",
                     http::parse_url(request.url)->host, fault.what());
}

std::optional<RemoteFile> Remote::describe(const std::string& revision, const std::string& name) {
  Response response;
  retry(name, [&] {
    response = follow_redirects({.method = "HEAD", .url = file_url(revision, name)});
    if (!response.succeeded() && !response.redirects() && !says_no_such_file(response)) fail(response);
  });
  if (says_no_such_file(response)) return std::nullopt;

  const auto size = response.number(response.headers.contains("x-linked-size") ? "x-linked-size" : "content-length");
  RemoteFile file{name, response.header("x-repo-commit"), etag_of(response), size.value_or(0)};
  if (!size || !is_commit(file.commit) || !is_etag(file.etag)) {
    throw MachineError("{}: {} gave no valid commit, etag and size for {}. Check HF_ENDPOINT and the proxy.", repo_.id,
                       host_, name);
  }
  if (is_commit(revision) && file.commit != revision) {
    throw MachineError("{}: {} offers {} from commit {}, not from {}. Check HF_ENDPOINT.", repo_.id, host_, name,
                       file.commit, revision);
  }
  answered_ = true;
  return file;
}

// `path` is below the repository's part of the hub's API.
Response Remote::get_listing(const std::string& path) {
  const std::string url = fmt::format("{}/api/{}s/{}/{}", settings_.server.url, repo_.noun(), repo_.id, path);
  Response response;
  retry("the list of files", [&] {
    response = follow_redirects({.url = url, .most_bytes = kLongestListing});
    if (!response.succeeded()) fail(response);
  });
  return response;
}

void Remote::fail_to_list() const {
  throw MachineError("{}: {} gave no valid list of files. Check HF_ENDPOINT and the proxy.", repo_.id, host_);
}

std::vector<std::string> Remote::list_tree(const std::string& commit) try {
  std::vector<std::string> files;
  std::set<std::string> asked;
  for (std::optional<std::string> query = "?recursive=true"; query;) {
    if (!asked.insert(*query).second) fail_to_list();
    const Response response = get_listing("tree/" + commit + *query);
    query = next_page(response);
    const Json page = Json::parse(response.body);
    for (const Json& entry : page.get_ref<const Json::array_t&>()) {
      if (entry.at("type") == "file") files.push_back(entry.at("path").get<std::string>());
    }
  }
  return files;
} catch (const Json::exception&) {
  fail_to_list();
}

// A large repository's description leaves files out, so the tree is read too. Some mirrors serve no tree.
Listing Remote::list(const std::string& revision) try {
  const Json info = Json::parse(get_listing("revision/" + http::url_encode(revision)).body);
  Listing listing{info.at("sha").get<std::string>()};
  for (const Json& file : info.value("siblings", Json::array())) listing.files.push_back(file.at("rfilename"));
  if (!is_commit(listing.commit) || (is_commit(revision) && listing.commit != revision)) fail_to_list();
  answered_ = true;
  try {
    listing.files = list_tree(listing.commit);
  } catch (const Error&) {
    if (listing.files.empty() || listing.files.size() >= kSurelyAllSiblings) throw;
  }
  return listing;
} catch (const Json::exception&) {
  fail_to_list();
}

void Remote::download(const RemoteFile& file, const fs::path& path) {
  const fs::path partial = path.string() + ".incomplete";
  make_directories(path.parent_path());
  // Two tries only: a second wrong checksum is no accident, and a file may have gigabytes.
  for (int copy = 0; copy < 2; ++copy) {
    const auto attempt = [&] { download_rest(file, partial); };
    retry(file.name, attempt, partial);
    if (matches_etag(partial, file.etag)) return rename_durably(partial, path);
    discard(partial);
    log::warning("{}: {} arrived with the wrong checksum, and was discarded.", repo_.id, file.name);
  }
  throw MachineError("{}: {} does not match its checksum after two downloads from {}. Check the proxy or the mirror.",
                     repo_.id, file.name, host_);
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
        if (response.status == 206) throw TransientFault("the server sent another part than was asked for");
        output = AppendedFile(partial);
        done = 0;
      }
      bar.emplace("Downloading " + file.name, file.size, done);
    }
    if (done + std::ssize(bytes) > file.size) {
      discard(partial);
      throw TransientFault(fmt::format("the server sent more than the file's {} bytes", file.size));
    }
    output.append(bytes);
    done += std::ssize(bytes);
    bar->update(done, fmt::format("{} of {}", format_bytes(done), total));
  };

  if (done < file.size) {
    http::Request request{.url = file_url(file.commit, file.name), .sink = on_bytes};
    if (done > 0) request.headers.push_back(fmt::format("Range: bytes={}-", done));
    const Response response = follow_redirects(request);
    if (response.status == 416) discard(partial);  // the range was refused
    if (!response.succeeded()) fail(response);
  }
  if (done < file.size) throw TransientFault(fmt::format("only {} of {} bytes arrived", done, file.size));
  output.sync();
}

// A server that ignores the range sends the file from its start, and is cut off once the bytes have come.
std::string Remote::read(const RemoteFile& file, uint64_t offset, uint64_t count) {
  struct Enough : std::exception {};
  std::string bytes;
  retry(file.name, [&] {
    const uint64_t first = offset + bytes.size();
    uint64_t passed = 0;
    const auto on_bytes = [&](const Response& response, std::string_view more) {
      const bool ranged = response.header("content-range").starts_with(fmt::format("bytes {}-", first));
      if (response.status == 206 && !ranged) throw TransientFault("the server sent another part than was asked for");
      const uint64_t skipped = ranged ? 0 : std::min<uint64_t>(first - passed, more.size());
      passed += skipped;
      if (more.size() - skipped > count - bytes.size()) {
        bytes += more.substr(skipped, count - bytes.size());
        throw Enough();
      }
      bytes += more.substr(skipped);
    };
    try {
      if (bytes.size() == count) return;
      const Response response =
          follow_redirects({.url = file_url(file.commit, file.name),
                            .headers = {fmt::format("Range: bytes={}-{}", first, offset + count - 1)},
                            .sink = on_bytes});
      if (!response.succeeded()) fail(response);
    } catch (const Enough&) {
      return;
    }
    if (bytes.size() < count) throw TransientFault(fmt::format("only {} of {} bytes arrived", bytes.size(), count));
  });
  return bytes;
}

void Remote::retry(const std::string& what, const std::function<void()>& attempt, const fs::path& partial) {
  int64_t furthest = size_or_zero(partial);
  for (int failures = 0;; ++failures) {
    try {
      return attempt();
    } catch (const TransientFault& fault) {
      if (const int64_t size = size_or_zero(partial); size > furthest) {
        furthest = size;
        failures = 0;
      }
      if (failures + 1 == kTries || (has_fallback_ && !answered_)) {
        throw MachineError("{}: cannot get {} from {}: {}. Check the network and the proxy settings, then run again.",
                           repo_.id, what, host_, fault.what());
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
  const bool has_token = settings_.server.token.has_value();
  std::string message = response.header("x-error-message");
  if (has_token) replace_all(message, *settings_.server.token, "***");
  const std::string answer = fmt::format("HTTP {}{}{}", status, message.empty() ? "" : ", ", utf8_prefix(message, 300));
  if (!response.from_server || status == 408 || status == 416 || status == 429 || status >= 500) {
    throw TransientFault(answer, requested_wait(response));
  }
  // The hub's 401 for a bad token has no error code. A valid token that may not read the repository gets 403 or 404.
  if (status == 401 && has_token && (settings_.token_expired || code.empty())) {
    throw InputError(
        "{}: {} rejects the token{}. Run `hf auth login --force`, or set HF_TOKEN to a new token from "
        "https://huggingface.co/settings/tokens.",
        repo_.id, host_, settings_.token_expired ? ", which has expired" : " (" + answer + ")");
  }
  if (code == "GatedRepo") {
    throw InputError("{} is a gated {}. Ask for access at https://huggingface.co/{}{}, and {}.", repo_.id, repo_.noun(),
                     repo_.kind == RepoKind::Dataset ? "datasets/" : "", repo_.id,
                     has_token ? "check that the token (HF_TOKEN) is that account's and may read gated ones"
                               : "set HF_TOKEN to a token from https://huggingface.co/settings/tokens");
  }
  if (code == "RevisionNotFound") {
    throw InputError("{} has no branch, tag or commit '{}'. Check the revision.", repo_.id, repo_.revision);
  }
  if (status == 401 || status == 404) {
    throw InputError("{}: {} has no such {}, or it is private. Check the name; for a private one, {}.", repo_.id, host_,
                     repo_.noun(), has_token ? "use a token that may read it" : "set HF_TOKEN");
  }
  if (status == 403) {
    throw InputError("{}: {} refuses access ({}). Set HF_TOKEN to a token that may read this {}.", repo_.id, host_,
                     answer, repo_.noun());
  }
  throw MachineError("{}: {} answered {}. Check HF_ENDPOINT and the proxy.", repo_.id, host_, answer);
}

}  // namespace finetune::hub
