#include "serve/http.h"

#include <future>

#include "base/strings.h"
#include "base/unicode.h"
#include "serve/openai_request.h"
#include "serve/routes.h"

namespace finetune {
namespace {

constexpr size_t kMostBodyBytes = 4 << 20;
constexpr size_t kMostBytesOfLargeBodies = 64 * kMostBodyBytes;
constexpr int64_t kSpareConnections = 512;  // which upload, are refused, or ask for /health, while the queue is full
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

// A JSON object, or a form's fields as one. `curl -d` calls JSON a form too.
OrderedJson read_fields(const HttpRequest& request) {
  const bool url_encoded = !is_openais(request) && request.has_type("application/x-www-form-urlencoded") &&
                           !trim(request.body).starts_with('{');
  if (url_encoded || request.has_type("multipart/form-data")) {
    Json fields = Json::object();
    for (const auto& [name, value] : request.form(kMostColumns))
      fields[unicode::repaired(name)] = unicode::repaired(value);
    return fields;
  }
  OrderedJson fields = parse_ordered_json(request.body, "the body");
  if (!fields.is_object()) throw Refusal(400, "the body must be a JSON object.");
  return fields;
}

// On one of the threads that parse and tokenise, for which the request may have waited.
HttpResponse submit_request(Service& service, const HttpRequest& request) {
  service.refuse_if_stopping();
  if (request.client_has_left()) throw Refusal(400, "the client has closed its side of the connection. Keep it open.");
  const OrderedJson fields = read_fields(request);
  if (is_openais(request)) return complete(service, fields, /*chat=*/request.path == "/v1/chat/completions");
  const std::optional<std::string> name = request.parameter("model");
  const ServedModel& model = name ? find_model(service, *name) : *service.models().front();
  return request.path == "/predict" ? predict_row(service, model, fields) : predict_table(service, model, fields);
}

}  // namespace

HttpServer::HttpServer(const ServeSettings& settings, Access access)
    : access_(std::move(access)),
      listener_(settings.host, settings.port, "--port",
                {settings.max_requests + kSpareConnections, kMostBodyBytes, kMostBytesOfLargeBodies}),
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
  const std::lock_guard lock(mutex_);
  ++responses_[response.status];
  return response;
}

HttpResponse HttpServer::answer_get(const HttpRequest& request) {
  if (request.path == "/metrics") return {200, "text/plain; version=0.0.4; charset=utf-8", render_metrics()};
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

// The status is sent once the request has its place. A later failure is told in the body, which then lacks its last
// chunk.
HttpResponse HttpServer::answer_post(const HttpRequest& request) {
  const auto task =
      std::make_shared<std::packaged_task<HttpResponse()>>([&] { return submit_request(*service_, request); });
  std::future<HttpResponse> submitted = task->get_future();
  const bool large = request.body.size() > HttpListener::kSmallBodyBytes || request.path == "/batch_predict";
  (large ? large_requests_ : small_requests_).run([task] { (*task)(); });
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

std::string HttpServer::render_metrics() {
  const Service::Counts counts = service_->counts();
  std::string text;
  const auto add = [&](std::string_view name, const char* help, std::optional<int64_t> value) {
    text += fmt::format("# HELP finetune_{0} {1}\n# TYPE finetune_{0} {2}\n", name, help,
                        name.ends_with("_total") ? "counter" : "gauge");
    if (value) text += fmt::format("finetune_{} {}\n", name, *value);
  };
  add("requests", "Requests that are being answered or wait.", counts.requests);
  add("answers_running", "Answers that have a place in a KV cache.", counts.running);
  add("answers_waiting", "Answers that wait for one, and rows that wait to be scored.", counts.waiting);
  add("prompt_tokens_total", "Tokens of all the answers' prompts.", counts.prompt_tokens);
  add("generated_tokens_total", "Tokens generated.", counts.generated_tokens);
  add("computed_tokens_total", "Tokens that went through a model to generate or to score. A shared prefix counts once.",
      counts.computed_tokens);
  add("responses_total", "Responses, by HTTP status.", std::nullopt);
  const std::lock_guard lock(mutex_);
  for (const auto& [status, count] : responses_)
    text += fmt::format("finetune_responses_total{{status=\"{}\"}} {}\n", status, count);
  return text;
}

}  // namespace finetune
