#include "hub/http_client.h"

#include <curl/curl.h>
#include <unistd.h>

#include <array>
#include <charconv>

#include "base/error.h"
#include "base/strings.h"

namespace finetune::http {
namespace {

using CurlText = std::unique_ptr<char, void (*)(void*)>;

CURL* new_handle() {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURL* handle = started == CURLE_OK ? curl_easy_init() : nullptr;
  ensure(handle != nullptr, "libcurl starts");
  return handle;
}

// The state of libcurl's callbacks. An exception must not pass through libcurl, so it is kept here and rethrown.
struct Transfer {
  const Request& request;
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

size_t on_body(char* bytes, size_t /*item_size*/, size_t count, Transfer* transfer) try {
  Response& response = transfer->response;
  if (transfer->request.sink && response.succeeded()) {
    transfer->request.sink(response, {bytes, count});
  } else if (response.body.append(bytes, count).size() > transfer->request.most_bytes) {
    throw TransientFault("the answer does not end");
  }
  return count;
} catch (...) {
  transfer->failure = std::current_exception();
  return 0;
}

int on_progress(Transfer* transfer, curl_off_t /*to_get*/, curl_off_t /*got*/, curl_off_t /*to_send*/,
                curl_off_t /*sent*/) try {
  if (transfer->request.heartbeat) transfer->request.heartbeat();
  return 0;
} catch (...) {
  transfer->failure = std::current_exception();
  return 1;
}

// The wheel's libcurl knows only Debian's place for the trusted certificates. Red Hat and SUSE have their own.
const char* certificates_elsewhere() {
  const auto exists = [](const char* file) { return access(file, R_OK) == 0; };
  if (exists("/etc/ssl/certs/ca-certificates.crt")) return nullptr;
  for (const char* file : {"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/ssl/ca-bundle.pem"}) {
    if (exists(file)) return file;
  }
  return nullptr;
}

void set_options(CURL* curl, const Server& server, Transfer& transfer) {
  const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(curl, option, value); };
  const Request& request = transfer.request;
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_USERAGENT, "finetune");
  set(CURLOPT_BUFFERSIZE, 512L * 1024);
  if (const char* file = certificates_elsewhere()) {
    for (const CURLoption option : {CURLOPT_CAINFO, CURLOPT_PROXY_CAINFO}) set(option, file);
  }
  if (server.certificates) set(CURLOPT_CAINFO, server.certificates->c_str());
  if (server.proxy_certificates) set(CURLOPT_PROXY_CAINFO, server.proxy_certificates->c_str());
  if (server.certificate_folder) set(CURLOPT_CAPATH, server.certificate_folder->c_str());
  set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
  if (request.method == "HEAD") set(CURLOPT_NOBODY, 1L);
  if (!request.body.empty()) {
    set(CURLOPT_POSTFIELDS, request.body.data());  // NOLINT(bugprone-suspicious-stringview-data-usage): sized below
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
  }
  set(CURLOPT_TIMEOUT, request.seconds);
  set(CURLOPT_CONNECTTIMEOUT, request.stall_seconds);
  set(CURLOPT_LOW_SPEED_LIMIT, request.stall_seconds > 0 ? 1L : 0L);
  set(CURLOPT_LOW_SPEED_TIME, request.stall_seconds);
  set(CURLOPT_HEADERFUNCTION, on_header);
  set(CURLOPT_WRITEFUNCTION, on_body);
  set(CURLOPT_XFERINFOFUNCTION, on_progress);
  set(CURLOPT_NOPROGRESS, 0L);
  for (const CURLoption state : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA}) set(state, &transfer);
}

}  // namespace

std::optional<Url> parse_url(const std::string& base, const std::string& link) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> url(curl_url(), curl_url_cleanup);
  if (curl_url_set(url.get(), CURLUPART_URL, base.c_str(), 0) != CURLUE_OK) return std::nullopt;
  if (!link.empty() && curl_url_set(url.get(), CURLUPART_URL, link.c_str(), 0) != CURLUE_OK) return std::nullopt;
  const auto part = [&](CURLUPart which, unsigned flags = 0) {
    char* value = nullptr;
    curl_url_get(url.get(), which, &value, flags);
    const CurlText owner(value, curl_free);
    return std::string(value != nullptr ? value : "");
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return std::nullopt;
  const std::string host = ascii_lower(part(CURLUPART_HOST));
  return Url{part(CURLUPART_URL), host,
             fmt::format("{}://{}:{}", scheme, host, part(CURLUPART_PORT, CURLU_DEFAULT_PORT))};
}

std::string url_encode(const std::string& text) {
  return CurlText(curl_easy_escape(nullptr, text.c_str(), static_cast<int>(text.size())), curl_free).get();
}

std::optional<int64_t> Response::number(const std::string& name) const {
  const auto value = spelled_number<int64_t>(header(name));
  return value && *value >= 0 ? value : std::nullopt;
}

Client::Client(Server server) : server_(std::move(server)), curl_(new_handle(), curl_easy_cleanup) {}

Response Client::send(const Request& request) {
  const std::optional<Url> own = parse_url(server_.url);
  const std::optional<Url> target = parse_url(request.url);
  if (!own || !target) throw TransientFault("the address is not a valid URL");
  Transfer transfer{request, {.from_server = target->origin == own->origin}};
  CURL* curl = curl_.get();
  set_options(curl, server_, transfer);

  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Accept-Encoding: identity"), curl_slist_free_all);
  for (const std::string& header : request.headers) curl_slist_append(headers.get(), header.c_str());
  if (transfer.response.from_server && server_.login) {
    curl_easy_setopt(curl, CURLOPT_USERNAME, server_.login->first.c_str());
    curl_easy_setopt(curl, CURLOPT_PASSWORD, server_.login->second.c_str());
  } else if (transfer.response.from_server && server_.token) {
    curl_slist_append(headers.get(), ("Authorization: Bearer " + *server_.token).c_str());
  }
  std::array<char, CURL_ERROR_SIZE> detail{};
  curl_easy_setopt(curl, CURLOPT_URL, target->text.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  const CURLcode result = curl_easy_perform(curl);
  curl_easy_reset(curl);  // forgets the credentials and the pointers to locals, and keeps the open connections

  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (result == CURLE_OK) return std::move(transfer.response);
  const char* summary = curl_easy_strerror(result);
  throw ConnectionFault(detail[0] != '\0' ? detail.data() : summary, summary,
                        result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE);
}

}  // namespace finetune::http
