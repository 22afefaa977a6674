#include "serve/http.h"

#include <httplib.h>

#include "base/sha256.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "serve/openai_request.h"
#include "serve/routes.h"
#include "telemetry/listening.h"

namespace finetune {
namespace {

constexpr size_t kMostBodyBytes = 4 << 20;
constexpr size_t kMostFields = 1000;
constexpr size_t kSpareThreads = 32;  // which refuse requests, and answer /health, while the queue is full

bool is_openais(const httplib::Request& request) { return request.path.starts_with("/v1/"); }

OrderedJson error_body(const httplib::Request& request, const Refusal& refusal) {
  return is_openais(request) ? describe_refusal(refusal) : OrderedJson{{"error", refusal.what()}};
}

void refuse(const httplib::Request& request, httplib::Response& response, const Refusal& refusal) {
  response.status = refusal.status;
  response.set_content(dump_json(error_body(request, refusal)), "application/json");
  if (refusal.status == 429) response.set_header("Retry-After", "1");
  if (refusal.status == 401) response.set_header("WWW-Authenticate", "Bearer");
}

// Hashes are compared, so that the time says nothing of the key.
void authorise(const httplib::Request& request, const ServeSettings& settings) {
  const std::string given = request.get_header_value("Authorization");
  constexpr std::string_view kScheme = "bearer ";
  if (!settings.api_key ||
      (ascii_lower(given).starts_with(kScheme) && sha256(given.substr(kScheme.size())) == sha256(*settings.api_key)))
    return;
  throw Refusal(401, "the API key is missing or wrong. Send the server's FINETUNE_API_KEY as a bearer token.", {},
                "invalid_api_key");
}

// A JSON object, or a form's fields as one. What is beyond the limit is read and dropped, so that the client gets to
// read the refusal.
OrderedJson read_fields(const httplib::Request& request, const httplib::ContentReader& reader, bool keeps) {
  std::vector<std::pair<std::string, std::string>> parts;
  size_t size = 0;
  const auto begin = [&](const httplib::MultipartFormData& part) {
    parts.emplace_back(part.name, "");
    return parts.size() <= kMostFields;
  };
  const auto add = [&](const char* data, size_t count) {
    size += count;
    if (size <= kMostBodyBytes && keeps) parts.back().second.append(data, count);
    return size <= 16 * kMostBodyBytes;
  };
  const bool multipart = request.is_multipart_form_data();
  if (!multipart) parts.emplace_back();
  const bool whole = multipart ? reader(begin, add) : reader(add);
  if (!keeps) return {};
  if (size > kMostBodyBytes)
    throw Refusal(413, fmt::format("the body may have {}. Send less.", format_bytes(kMostBodyBytes)));
  if (!whole) throw Refusal(400, "the body could not be read.");

  const bool is_form =
      !is_openais(request) && request.get_header_value("Content-Type").starts_with("application/x-www-form-urlencoded");
  if (!multipart && (!is_form || trim(parts[0].second).starts_with('{'))) {
    if (!parse_json(parts[0].second, "the body").is_object()) throw Refusal(400, "the body must be a JSON object.");
    return OrderedJson::parse(parts[0].second);
  }
  httplib::Params form(parts.begin() + (multipart ? 0 : 1), parts.end());
  if (!multipart) httplib::detail::parse_query_text(parts[0].second, form);
  if (form.size() > kMostFields) throw Refusal(413, fmt::format("a form may have {} fields. Send fewer.", kMostFields));
  OrderedJson fields = OrderedJson::object();
  for (const auto& [name, value] : form) fields[unicode::repaired(name)] = unicode::repaired(value);
  return fields;
}

// Only while a body is being sent can the library tell that its client has gone. So the status comes first, and a later
// failure is told in the body, which then ends without its last chunk.
void send_reply(const httplib::Request& request, httplib::Response& response, const Reply& reply) {
  const auto provide = [reply, openai = is_openais(request)](size_t /*offset*/, httplib::DataSink& sink) {
    try {
      reply.send([&](std::string_view text) {
        return text.empty() ? sink.is_writable() : sink.write(text.data(), text.size());
      });
      sink.done();
      return true;
    } catch (const std::exception& error) {
      const std::string body =
          dump_json(openai ? describe_refusal({500, error.what()}) : OrderedJson{{"error", error.what()}});
      const std::string text = reply.content_type == "text/event-stream" ? fmt::format("data: {}\n\n", body) : body;
      sink.write(text.data(), text.size());
      log::warning("a request failed: {}", error.what());
      return false;
    }
  };
  response.set_header("Cache-Control", "no-store");
  response.set_chunked_content_provider(reply.content_type, provide);
}

}  // namespace

void check_access(const ServeSettings& settings) {
  in_addr address{};
  const bool in_127 = inet_pton(AF_INET, settings.host.c_str(), &address) == 1 && ntohl(address.s_addr) >> 24U == 127;
  if (in_127 || settings.host == "localhost" || settings.host == "::1" || settings.api_key || settings.no_auth) return;
  throw ConfigError(
      "--host: {} can be reached from other machines. Set FINETUNE_API_KEY, or pass --no_auth to let anyone in.",
      settings.host);
}

HttpServer::HttpServer(ServeSettings settings)
    : settings_(std::move(settings)),
      server_(std::make_unique<httplib::Server>()),
      port_(bind_server(server_->set_tcp_nodelay(true), settings_.host, settings_.port, "--port")) {}

HttpServer::~HttpServer() { server_->stop(); }

std::string HttpServer::url() const {
  const bool bracketed = settings_.host.find(':') != std::string::npos;
  return fmt::format("http://{}:{}", bracketed ? "[" + settings_.host + "]" : settings_.host, port_);
}

void HttpServer::start(Service& service) {
  using httplib::Request;
  using httplib::Response;
  httplib::Server& server = *server_;
  server.new_task_queue = [this] { return new httplib::ThreadPool(settings_.max_requests + kSpareThreads); };
  server.set_keep_alive_max_count(1);  // an idle connection would hold a thread
  server.set_logger([this](const Request&, const Response& response) {
    const std::lock_guard lock(mutex_);
    ++responses_[response.status];
  });
  server.set_exception_handler([](const Request& request, Response& response, const std::exception_ptr& failure) {
    try {
      std::rethrow_exception(failure);
    } catch (const Refusal& refusal) {
      refuse(request, response, refusal);
    } catch (const InputError& error) {
      refuse(request, response, {400, error.what()});
    } catch (const std::exception& error) {
      log::warning("a request failed: {}", error.what());
      refuse(request, response, {500, error.what()});
    }
  });
  server.set_error_handler([](const Request& request, Response& response) {
    if (response.body.empty())
      refuse(request, response,
             {response.status, response.status == 404 ? "there is no such route." : "the request could not be read."});
  });

  const auto get = [&](const char* route, const std::function<void(const Request&, Response&)>& answer) {
    server.Get(route, [this, answer](const Request& request, Response& response) {
      authorise(request, settings_);
      answer(request, response);
    });
  };
  const auto post = [&](const char* route, const std::function<Reply(const Request&, const OrderedJson&)>& answer) {
    server.Post(route,
                [this, answer](const Request& request, Response& response, const httplib::ContentReader& reader) {
                  try {
                    authorise(request, settings_);
                  } catch (const Refusal&) {
                    read_fields(request, reader, /*keeps=*/false);
                    throw;
                  }
                  send_reply(request, response, answer(request, read_fields(request, reader, /*keeps=*/true)));
                });
  };
  const auto model_for = [&service](const Request& request) -> const ServedModel& {
    return request.has_param("model") ? find_model(service, request.get_param_value("model"))
                                      : *service.models().front();
  };
  server.Get("/health", [&service](const Request&, Response& response) {
    if (service.is_stopping()) throw Refusal(503, "the server is stopping.");
    response.set_content(R"({"status":"ok"})", "application/json");
  });
  get("/metrics", [this, &service](const Request&, Response& response) {
    response.set_content(render_metrics(service), "text/plain; version=0.0.4; charset=utf-8");
  });
  get("/v1/models", [&service](const Request&, Response& response) {
    OrderedJson list = {{"object", "list"}};
    for (const auto& model : service.models()) list["data"].push_back(describe_model(*model));
    response.set_content(dump_json(list), "application/json");
  });
  get("/v1/models/([^/]{1,255})", [&service](const Request& request, Response& response) {
    response.set_content(dump_json(describe_model(find_model(service, request.matches[1]))), "application/json");
  });
  post("/v1/chat/completions",
       [&service](const Request&, const OrderedJson& body) { return complete(service, body, /*chat=*/true); });
  post("/v1/completions",
       [&service](const Request&, const OrderedJson& body) { return complete(service, body, /*chat=*/false); });
  post("/predict", [&service, model_for](const Request& request, const OrderedJson& fields) {
    return predict_row(service, model_for(request), fields);
  });
  post("/batch_predict", [&service, model_for](const Request& request, const OrderedJson& fields) {
    return predict_table(service, model_for(request), fields);
  });
  post("/[^?]{0,255}",
       [](const Request&, const OrderedJson&) -> Reply { throw Refusal(404, "there is no such route."); });

  thread_ = std::jthread([this] { server_->listen_after_bind(); });
  while (!server.is_running()) std::this_thread::yield();  // until then, stop() would do nothing
  std::vector<std::string> names;
  for (const auto& model : service.models()) names.push_back(model->name());
  log::info("serving {} at {}", join(names), url());
}

std::string HttpServer::render_metrics(Service& service) {
  const Service::Counts counts = service.counts();
  std::string text;
  const auto add = [&](std::string_view name, const char* help, std::optional<int64_t> value) {
    text += fmt::format("# HELP finetune_{0} {1}\n# TYPE finetune_{0} {2}\n", name, help,
                        name.ends_with("_total") ? "counter" : "gauge");
    if (value) text += fmt::format("finetune_{} {}\n", name, *value);
  };
  add("requests", "Requests that are being answered or wait.", counts.requests);
  add("answers_running", "Answers that have a place in a KV cache.", counts.running);
  add("answers_waiting", "Answers that wait for one.", counts.waiting);
  add("prompt_tokens_total", "Tokens of all the answers' prompts.", counts.prompt_tokens);
  add("generated_tokens_total", "Tokens generated.", counts.generated_tokens);
  add("computed_tokens_total", "Tokens that went through a model to generate those. A shared prefix counts once.",
      counts.computed_tokens);
  add("responses_total", "Responses, by HTTP status.", std::nullopt);
  const std::lock_guard lock(mutex_);
  for (const auto& [status, count] : responses_)
    text += fmt::format("finetune_responses_total{{status=\"{}\"}} {}\n", status, count);
  return text;
}

}  // namespace finetune
