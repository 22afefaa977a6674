#include "serve/access.h"

#include <arpa/inet.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

#include "base/error.h"
#include "base/log.h"
#include "base/sha256.h"
#include "base/strings.h"

namespace finetune {
namespace {

constexpr std::string_view kAnyone = "*";
constexpr std::string_view kAfterScheme = "://";

bool is_address(const std::string& name) {
  in6_addr address{};
  return inet_pton(AF_INET, name.c_str(), &address) == 1 || inet_pton(AF_INET6, name.c_str(), &address) == 1;
}

// Of NAME, NAME:PORT or [ADDRESS]:PORT, in lower case.
std::string host_name(std::string_view host) {
  if (host.starts_with('[')) return ascii_lower(host.substr(1, host.find(']') - 1));
  if (!is_address(std::string(host))) host = host.substr(0, host.find(':'));
  return ascii_lower(host.substr(0, host.size() - (host.ends_with('.') ? 1 : 0)));
}

bool is_loopback(const std::string& name) {
  return name == "localhost" || name == "::1" || (name.starts_with("127.") && is_address(name));
}

// No stranger can register such a name, as of a container, a cluster's service or a machine on the local network.
bool is_private(const std::string& name) {
  constexpr std::array kEndings = {".local", ".internal", ".svc"};
  return is_address(name) || name.find('.') == std::string::npos ||
         std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

std::string machine_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return host_name(name.data());
}

std::string read_allowed_host(const std::string& given) {
  std::string name = host_name(given);
  if (given == kAnyone || (!name.empty() && given.find_first_of("/*, ") == std::string::npos)) return name;
  throw ConfigError("--allow_host: `{}` is not a name. Give one such as models.example.com, or `*` for all.", given);
}

// As a browser writes it: in lower case, with no path and no default port.
std::string read_allowed_origin(const std::string& given) {
  if (given == kAnyone) return given;
  std::string origin = ascii_lower(given);
  if (origin.ends_with('/')) origin.pop_back();
  const size_t scheme = origin.find(kAfterScheme);
  if (scheme == std::string::npos ||
      origin.find_first_of("/*?#, ", scheme + kAfterScheme.size()) != std::string::npos) {
    throw ConfigError(
        "--allow_origin: `{}` is not an origin. Give a scheme, a name and any port, such as http://localhost:3000, or "
        "`*` for all.",
        given);
  }
  if ((origin.starts_with("http:") && origin.ends_with(":80")) ||
      (origin.starts_with("https:") && origin.ends_with(":443")))
    origin.erase(origin.rfind(':'));
  return origin;
}

bool is_listed(const std::vector<std::string>& allowed, const std::string& one) {
  return std::ranges::count(allowed, one) + std::ranges::count(allowed, kAnyone) > 0;
}

}  // namespace

Access::Access(const ServeSettings& settings)
    : on_loopback_(is_loopback(host_name(settings.host))), hosts_{host_name(settings.host), machine_name(), "0.0.0.0"} {
  if (settings.api_key) key_hash_ = sha256(*settings.api_key);
  if (!on_loopback_ && !key_hash_ && !settings.no_auth) {
    throw ConfigError(
        "--host: {} can be reached from other machines. Set FINETUNE_API_KEY, or pass --no_auth to let anyone in.",
        settings.host);
  }
  std::ranges::transform(settings.allowed_hosts, std::back_inserter(hosts_), read_allowed_host);
  std::ranges::transform(settings.allowed_origins, std::back_inserter(origins_), read_allowed_origin);
  if (key_hash_ && !settings.allowed_hosts.empty())
    log::note("--allow_host changes nothing: with FINETUNE_API_KEY set, a request may be addressed to any name.");
}

bool Access::answers_to(const std::string& name) const {
  return is_loopback(name) || name.ends_with(".localhost") || is_listed(hosts_, name) ||
         (!on_loopback_ && is_private(name));
}

bool Access::allows_origin(const std::string& origin) const { return is_listed(origins_, ascii_lower(origin)); }

// A browser always sends a Host, and an Origin with any request that can run a model.
void Access::check_sender(const HttpRequest& request) const {
  if (key_hash_) return;
  const std::optional<std::string> host = request.header("Host");
  if (host && !answers_to(host_name(*host))) {
    throw Refusal(403,
                  fmt::format("the request's Host is `{}`, which is not this server's name. Start the server with "
                              "--allow_host for that name, or with FINETUNE_API_KEY.",
                              utf8_prefix(*host, 200)),
                  {}, "host_not_allowed");
  }
  const std::optional<std::string> origin = request.header("Origin");
  if (!origin || allows_origin(*origin) || (host && (origin == "http://" + *host || origin == "https://" + *host)))
    return;
  throw Refusal(403,
                fmt::format("the request's Origin is `{}`, whose pages may not call this server. Start the server "
                            "with --allow_origin for that origin.",
                            utf8_prefix(*origin, 200)),
                {}, "origin_not_allowed");
}

// Hashes are compared, so that the time says nothing of the key.
void Access::check_key(const HttpRequest& request) const {
  constexpr std::string_view kScheme = "bearer ";
  const std::string given = request.header("Authorization").value_or("");
  if (!key_hash_ || (ascii_lower(given).starts_with(kScheme) && sha256(given.substr(kScheme.size())) == key_hash_))
    return;
  throw Refusal(401, "the API key is missing or wrong. Send the server's FINETUNE_API_KEY as a bearer token.", {},
                "invalid_api_key");
}

void Access::add_cors_headers(const HttpRequest& request, HttpResponse& response) const {
  const std::optional<std::string> origin = request.header("Origin");
  if (!origin || !allows_origin(*origin)) return;
  auto& headers = response.headers;
  headers.emplace_back("Access-Control-Allow-Origin", *origin);
  headers.emplace_back("Access-Control-Expose-Headers", "Retry-After");
  headers.emplace_back("Vary", "Origin");
  if (request.method != "OPTIONS") return;
  headers.emplace_back("Access-Control-Allow-Methods", "GET, POST");
  headers.emplace_back("Access-Control-Max-Age", "600");
  if (const auto asked = request.header("Access-Control-Request-Headers"))
    headers.emplace_back("Access-Control-Allow-Headers", *asked);
  if (request.header("Access-Control-Request-Private-Network"))
    headers.emplace_back("Access-Control-Allow-Private-Network", "true");
}

}  // namespace finetune
