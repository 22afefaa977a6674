#include "serve/http.h"

#include <arpa/inet.h>

#include <future>

#include "base/base64.h"
#include "base/log.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "serve/answers.h"
#include "telemetry/socket.h"

namespace finetune {
namespace {

constexpr std::string_view kAnyone = "*";
constexpr std::string_view kAfterScheme = "://";

bool is_address(const std::string& name) {
  in6_addr address{};
  return inet_pton(AF_INET, name.c_str(), &address) == 1 || inet_pton(AF_INET6, name.c_str(), &address) == 1;
}

// The lower-case host in NAME, NAME:PORT or [ADDRESS]:PORT.
std::string host_name(std::string_view host) {
  if (host.starts_with('[')) return ascii_lower(host.substr(1, host.find(']') - 1));
  if (!is_address(std::string(host))) host = host.substr(0, host.find(':'));
  return ascii_lower(host.substr(0, host.size() - (host.ends_with('.') ? 1 : 0)));
}

// Whether the name is one that no stranger can register: a container's, a cluster service's or a local machine's.
bool is_private(const std::string& name) {
  constexpr std::array kEndings = {".local", ".internal", ".svc"};
  return is_address(name) || name.find('.') == std::string::npos ||
         std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

std::string read_allowed_host(const std::string& given) {
  std::string name = host_name(given);
  if (given == kAnyone || (!name.empty() && given.find_first_of("/*, ") == std::string::npos)) return name;
  throw ConfigError("--allow_host: `{}` is not a name. Give one such as models.example.com, or `*` for all.", given);
}

// Normalises an origin to the form that browsers send: in lower case, with no path and no default port.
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

constexpr size_t kMostBodyBytes = 4 << 20;
constexpr size_t kMostBytesOfLargeBodies = 64 * kMostBodyBytes;
constexpr int64_t kSpareConnections = 512;  // for uploads, refusals and /health while the queue is full
constexpr std::string_view kOneModel = "/v1/models/";

bool is_openais(const HttpRequest& request) { return request.path.starts_with("/v1/"); }

std::string_view method_of(std::string_view path) {
  if (path == "/health" || path == "/metrics" || path == "/v1/models" || path.starts_with(kOneModel)) return "GET";
  if (path == "/v1/chat/completions" || path == "/v1/completions" || path == "/predict" || path == "/batch_predict")
    return "POST";
  throw Refusal(404, "there is no such route.");
}

Refusal refusal_for(const std::exception_ptr& failure) try {
  std::rethrow_exception(failure);
} catch (const Refusal& refusal) {
  return refusal;
} catch (const InputError& error) {
  return {400, error.what()};
} catch (const std::exception& error) {
  log::warning("a request failed: {}", error.what());
  return {500, error.what()};
}

std::string error_body(const HttpRequest& request, const Refusal& refusal) {
  return dump_json(is_openais(request) ? describe_refusal(refusal) : OrderedJson{{"error", refusal.what()}});
}

// The body's JSON object, or a form's fields as an object. `curl -d` labels JSON as a form too.
OrderedJson read_fields(const HttpRequest& request) {
  const bool url_encoded = !is_openais(request) && request.has_type("application/x-www-form-urlencoded") &&
                           !trim(request.body).starts_with('{');
  if (url_encoded || request.has_type("multipart/form-data")) {
    Json fields = Json::object();
    for (const auto& [name, value] : request.form(kMostColumns))
      fields[unicode::repaired(name)] =
          starts_like_picture(value) ? "data:;base64," + to_base64(value) : unicode::repaired(value);
    return fields;
  }
  OrderedJson fields = parse_ordered_json(request.body, "the body");
  if (!fields.is_object()) throw Refusal(400, "the body must be a JSON object.");
  return fields;
}

// Runs on a thread that parses and tokenises. The server or the client may have stopped while the request waited for
// that thread.
HttpResponse submit_request(Service& service, const HttpRequest& request) {
  service.refuse_if_stopping();
  if (request.client_has_left())
    throw Refusal(400, "the client has closed its side of the connection. Keep the connection open.");
  const OrderedJson fields = read_fields(request);
  if (is_openais(request)) return complete(service, fields, /*chat=*/request.path == "/v1/chat/completions");
  const std::optional<std::string> name = request.parameter("model");
  const ServedModel& model = name ? find_model(service, *name) : *service.models().front();
  return request.path == "/predict" ? predict_row(service, model, fields) : predict_table(service, model, fields);
}

}  // namespace

Access::Access(const ServeSettings& settings)
    : on_loopback_(is_loopback(host_name(settings.host))),
      hosts_{host_name(settings.host), host_name(machine_name()), "0.0.0.0"} {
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

// Hashes are compared, so that timing reveals nothing of the key.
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

HttpServer::HttpServer(const ServeSettings& settings, Access access)
    : access_(std::move(access)),
      listener_(settings.host, settings.port, "--port",
                {settings.max_requests + kSpareConnections, (settings.sees_pictures ? 8 : 1) * kMostBodyBytes,
                 kMostBytesOfLargeBodies}),
      url_(fmt::format("http://{}:{}",
                       settings.host.find(':') == std::string::npos ? settings.host : "[" + settings.host + "]",
                       listener_.port())) {}

void HttpServer::start(Service& service) {
  service_ = &service;
  listener_.start(*this);
  std::vector<std::string> names;
  for (const auto& model : service.models()) names.push_back(model->name());
  log::info("serving {} at {}", join(names), url_);
}

void HttpServer::screen(const HttpRequest& request) {
  access_.check_sender(request);
  if (request.method == "OPTIONS") return;  // a browser's preflight, which never has the key
  if (request.path != "/health") access_.check_key(request);
  const std::string_view method = method_of(request.path);
  if ((request.method == "HEAD" ? "GET" : request.method) != method)
    throw Refusal(405, fmt::format("this route does not take that method. Use {}.", method));
  if (method == "POST") service_->refuse_if_stopping();
}

HttpResponse HttpServer::answer(const HttpRequest& request) {
  if (request.method == "OPTIONS") return finished(request, {204});
  return finished(request, request.method == "POST" ? answer_post(request) : answer_get(request));
}

HttpResponse HttpServer::refuse(const HttpRequest& request, const std::exception_ptr& failure) {
  const Refusal refusal = refusal_for(failure);
  HttpResponse response{refusal.status, "application/json", error_body(request, refusal)};
  if (refusal.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (refusal.status == 405) response.headers.emplace_back("Allow", method_of(request.path));
  if (refusal.status == 429) response.headers.emplace_back("Retry-After", "1");
  return finished(request, std::move(response));
}

HttpResponse HttpServer::finished(const HttpRequest& request, HttpResponse response) {
  access_.add_cors_headers(request, response);
  response.headers.emplace_back("Cache-Control", "no-store");
  metrics_.increment("finetune_responses_total", "Responses, by HTTP status.",
                     {{"status", std::to_string(response.status)}});
  return response;
}

HttpResponse HttpServer::answer_get(const HttpRequest& request) {
  if (request.path == "/metrics") {
    service_->write_metrics(metrics_);
    return metrics_.response();
  }
  OrderedJson body;
  if (request.path == "/health") {
    service_->refuse_if_stopping();
    body["status"] = "ok";
  } else if (request.path.starts_with(kOneModel)) {
    body = describe_model(find_model(*service_, request.path.substr(kOneModel.size())));
  } else {
    body["object"] = "list";
    for (const auto& model : service_->models()) body["data"].push_back(describe_model(*model));
  }
  return {200, "application/json", dump_json(body)};
}

// The status is sent once the request is in the queue. A later failure is reported in the body, which then lacks HTTP's
// closing chunk.
HttpResponse HttpServer::answer_post(const HttpRequest& request) {
  const auto task =
      std::make_shared<std::packaged_task<HttpResponse()>>([&] { return submit_request(*service_, request); });
  std::future<HttpResponse> submitted = task->get_future();
  const bool large = request.body.size() > HttpListener::kSmallBodyBytes || request.path == "/batch_predict";
  const auto has = [&](const char* parameter) { return request.body.find(parameter) != std::string::npos; };
  const bool may_compile = has("\"response_format\"") || has("\"tool_choice\"");
  (large ? large_requests_ : may_compile ? schema_requests_ : small_requests_).run([task] { (*task)(); });
  HttpResponse response = submitted.get();
  response.stream = [&request, next = std::move(response.stream), events = response.content_type == kEventStream] {
    try {
      return next();
    } catch (const std::exception& error) {
      log::warning("a request failed: {}", error.what());
      const std::string body = error_body(request, {500, error.what()});
      return BodyPiece{events ? server_sent_event(body) : body, BodyPiece::Then::Abort};
    }
  };
  return response;
}

}  // namespace finetune
