#include "hub/http.h"

#include <curl/curl.h>

#include <array>
#include <charconv>
#include <exception>
#include <utility>

#include "base/error.h"
#include "base/strings.h"

namespace finetune::hub {
namespace {

constexpr int kMaxRedirects = 10;

struct Url {
  std::string text;
  std::string host;
  std::string origin;  // scheme, host and port
};

// `link` may be relative to `base`. Nothing unless the result is an HTTP or HTTPS URL.
std::optional<Url> parse_url(const std::string& base, const std::string& link = "") {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> url(curl_url(), curl_url_cleanup);
  if (curl_url_set(url.get(), CURLUPART_URL, base.c_str(), 0) != CURLUE_OK) return std::nullopt;
  if (!link.empty() && curl_url_set(url.get(), CURLUPART_URL, link.c_str(), 0) != CURLUE_OK) return std::nullopt;
  const auto part = [&](CURLUPart which, unsigned flags = 0) {
    char* value = nullptr;
    curl_url_get(url.get(), which, &value, flags);
    const std::unique_ptr<char, void (*)(void*)> owner(value, curl_free);
    return std::string(value != nullptr ? value : "");
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return std::nullopt;
  const std::string host = ascii_lower(part(CURLUPART_HOST));
  return Url{part(CURLUPART_URL), host,
             fmt::format("{}://{}:{}", scheme, host, part(CURLUPART_PORT, CURLU_DEFAULT_PORT))};
}

CURL* new_handle() {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURL* handle = started == CURLE_OK ? curl_easy_init() : nullptr;
  ensure(handle != nullptr, "libcurl starts");
  return handle;
}

// What libcurl's callbacks work on. An exception must not pass through libcurl, so it waits here.
struct Transfer {
  const Http::Sink& sink;
  Response response;
  std::exception_ptr failure;
};

size_t on_header(char* bytes, size_t /*item_size*/, size_t count, Transfer* transfer) {
  const std::string_view line(bytes, count);
  Response& response = transfer->response;
  if (line.starts_with("HTTP/")) {
    const std::string_view code = trim(line.substr(std::min(line.find(' '), count)));
    std::from_chars(code.data(), code.data() + code.size(), response.status);
    response.headers.clear();
  } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    response.headers[ascii_lower(line.substr(0, colon))] = trim(line.substr(colon + 1));
  }
  return count;
}

size_t on_body(char* bytes, size_t /*item_size*/, size_t count, Transfer* transfer) {
  try {
    if (transfer->response.succeeded()) transfer->sink(transfer->response, {bytes, count});
    return count;
  } catch (...) {
    transfer->failure = std::current_exception();
    return 0;
  }
}

}  // namespace

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::optional<int64_t> Response::number(const std::string& name) const {
  const std::string text = header(name);
  int64_t value = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), value).ptr;
  return value >= 0 && *end == '\0' ? std::optional(value) : std::nullopt;
}

Http::Http(Settings settings) : settings_(std::move(settings)), curl_(new_handle(), curl_easy_cleanup) {
  const auto endpoint = parse_url(settings_.endpoint);
  if (!endpoint) throw ConfigError("HF_ENDPOINT is not a URL. Set it to one like https://huggingface.co, or unset it.");
  origin_ = endpoint->origin;
  host_ = endpoint->host;
}

Response Http::head(const std::string& path) { return follow(path, 0, nullptr); }

Response Http::get(const std::string& path, int64_t first_byte, const Sink& sink) {
  return follow(path, first_byte, sink);
}

Response Http::post(const std::string& path, const std::string& form, const Sink& sink) {
  return send(settings_.endpoint + path, 0, sink, form);
}

std::string Http::without_token(std::string text) const {
  constexpr std::string_view kMask = "***";
  if (!has_token()) return text;
  for (size_t at = 0; (at = text.find(*settings_.token, at)) != std::string::npos; at += kMask.size()) {
    text.replace(at, settings_.token->size(), kMask);
  }
  return text;
}

Response Http::follow(const std::string& path, int64_t first_byte, const Sink& sink) {
  std::string url = settings_.endpoint + path;
  std::map<std::string, std::string> kept;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    Response response = send(url, first_byte, sink);
    for (const auto& [name, value] : kept) response.headers[name] = value;
    if (!response.redirects()) return response;
    const auto next = parse_url(url, response.header("location"));
    if (!next) throw MachineError("{} redirects to something that is not a web address. Check HF_ENDPOINT.", host_);
    if (!sink && next->origin != origin_ && response.headers.contains("x-linked-size")) return response;
    for (const char* name : {"x-repo-commit", "x-linked-etag", "x-linked-size"}) {
      if (response.headers.contains(name)) kept[name] = response.header(name);
    }
    url = next->text;
  }
  throw MachineError("{} redirects more than {} times. Check HF_ENDPOINT and the proxy.", host_, kMaxRedirects);
}

// Proxies need no option: libcurl reads https_proxy, no_proxy and the like itself.
void Http::set_connection_options(bool downloading) {
  CURL* curl = curl_.get();
  curl_easy_reset(curl);  // keeps the open connections
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "finetune");
  if (settings_.certificates) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, settings_.certificates->c_str());
    curl_easy_setopt(curl, CURLOPT_PROXY_CAINFO, settings_.certificates->c_str());
  }
  if (settings_.certificate_folder) curl_easy_setopt(curl, CURLOPT_CAPATH, settings_.certificate_folder->c_str());
  if (downloading) {
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, settings_.stall_seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, settings_.stall_seconds);
  } else {
    curl_easy_setopt(curl, CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, settings_.lookup_seconds);
  }
}

Response Http::send(const std::string& url, int64_t first_byte, const Sink& sink, const std::string& form) {
  const auto target = parse_url(url);
  ensure(target.has_value(), "paths are encoded and redirects checked");
  Transfer transfer{sink};
  transfer.response.from_hub = target->origin == origin_;

  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Accept-Encoding: identity"), curl_slist_free_all);
  if (first_byte > 0) curl_slist_append(headers.get(), fmt::format("Range: bytes={}-", first_byte).c_str());
  if (has_token() && transfer.response.from_hub && form.empty()) {
    curl_slist_append(headers.get(), ("Authorization: Bearer " + *settings_.token).c_str());
  }

  set_connection_options(sink != nullptr);
  CURL* curl = curl_.get();
  std::array<char, CURL_ERROR_SIZE> detail{};
  curl_easy_setopt(curl, CURLOPT_URL, target->text.c_str());
  if (!form.empty()) curl_easy_setopt(curl, CURLOPT_POSTFIELDS, form.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  const CURLcode result = curl_easy_perform(curl);
  curl_easy_reset(curl);  // it points at locals

  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (result == CURLE_OK) return transfer.response;
  const std::string reason = detail[0] != '\0' ? detail.data() : curl_easy_strerror(result);
  if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE) {
    throw MachineError("Cannot trust {}: {}. Set SSL_CERT_FILE to the certificates that your network needs.",
                       target->host, reason);
  }
  throw PassingFault(reason);
}

}  // namespace finetune::hub
