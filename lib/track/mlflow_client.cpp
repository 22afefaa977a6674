#include "base/strings.h"
#include "track/tracker.h"

namespace finetune {
namespace {

constexpr long kRequestSeconds = 30;

http::Server tracking_server(const std::string& uri) {
  http::Server server{.url = uri, .certificates = environment("MLFLOW_TRACKING_SERVER_CERT_PATH")};
  const auto user = environment("MLFLOW_TRACKING_USERNAME");
  const auto password = environment("MLFLOW_TRACKING_PASSWORD");
  if (user && password) server.login = {*user, *password};
  if (const auto token = environment("MLFLOW_TRACKING_TOKEN")) server.token = trim(*token);
  return server;
}

TrackerFault fault_of(long status, const Json& answer) {
  using Kind = TrackerFault::Kind;
  // The server's own message is left out, since a server may echo the Authorization header.
  std::string code = answer.contains("error_code") ? answer["error_code"].dump() : "";
  std::erase_if(code, [](char letter) { return letter != '_' && (letter < 'A' || letter > 'Z'); });
  std::string message = fmt::format("the server answered HTTP {}{}", status, code.empty() ? "" : " " + code);
  if (status == 408 || status == 429 || status >= 500) return TrackerFault(message, Kind::Transient, code);
  if (status == 401 || status == 403) message += "; check MLFLOW_TRACKING_TOKEN, or _USERNAME and _PASSWORD";
  if (environment("MLFLOW_WORKSPACE")) message += "; check that the workspace in MLFLOW_WORKSPACE exists";
  const bool refusal = status == 400 || status == 413 || code == "RESOURCE_DOES_NOT_EXIST";
  return TrackerFault(message, refusal ? Kind::Refusal : Kind::Lasting, code);
}

// A user who may not create experiments may still use one.
std::string experiment_called(MlflowClient& client, const std::string& name) {
  try {
    return client.post("experiments/create", {{"name", name}}).at("experiment_id");
  } catch (const TrackerFault& fault) {
    if (fault.code.empty() || fault.kind == TrackerFault::Kind::Transient) throw;
    return client.get("experiments/get-by-name", "experiment_name", name).at("experiment").at("experiment_id");
  }
}

}  // namespace

std::string mlflow_uri() {
  std::string uri(trim(environment("MLFLOW_TRACKING_URI").value_or("")));
  if (!uri.starts_with("http://") && !uri.starts_with("https://")) {
    throw ConfigError(
        "--mlflow: MLFLOW_TRACKING_URI {}. Set it to a tracking server's address, such as http://localhost:5000; "
        "`mlflow server` starts one.",
        uri.empty() ? "is not set" : "does not start with http:// or https://");
  }
  while (uri.ends_with('/')) uri.pop_back();
  return uri;
}

MlflowClient::MlflowClient(std::function<bool()> abandoned)
    : uri_(mlflow_uri()), abandoned_(std::move(abandoned)), client_(tracking_server(uri_)) {}

Json MlflowClient::get(const std::string& method, const std::string& name, const std::string& value) {
  return send("GET", fmt::format("mlflow/{}?{}={}", method, name, http::url_encode(value)), "");
}

void MlflowClient::upload(const std::string& artifacts, const std::string& name, const std::string& content) {
  constexpr std::string_view kServed = "mlflow-artifacts:/";
  if (!artifacts.starts_with(kServed)) throw TrackerFault("the server takes no artifacts; add --serve-artifacts");
  std::string path = artifacts.substr(kServed.size());
  if (path.starts_with('/')) path.erase(0, path.find('/', 1) + 1);  // a host, which is this server
  send("PUT", fmt::format("mlflow-artifacts/artifacts/{}/{}", path, name), content);
}

Json MlflowClient::send(const char* verb, const std::string& path, const std::string& body) try {
  http::Request request{.method = verb, .url = uri_ + "/api/2.0/" + path, .body = body, .seconds = kRequestSeconds};
  request.headers.emplace_back(path.starts_with("mlflow/") ? "Content-Type: application/json"
                                                           : "Content-Type: application/octet-stream");
  if (const auto workspace = environment("MLFLOW_WORKSPACE"))  // encoding changes no valid name
    request.headers.push_back("X-MLFLOW-WORKSPACE: " + http::url_encode(std::string(trim(*workspace))));
  request.heartbeat = [this] {
    if (abandoned_()) throw TrackerFault("the server is too slow");
  };
  const http::Response response = client_.send(request);
  Json answer = Json::parse(response.body, nullptr, /*allow_exceptions=*/false);
  if (response.status == 200 && answer.is_object()) return answer;
  throw fault_of(response.status, answer);
} catch (const http::ConnectionFault& fault) {
  throw TrackerFault(fault.summary, TrackerFault::Kind::Transient);
} catch (const http::TransientFault& fault) {
  throw TrackerFault(fault.what(), TrackerFault::Kind::Transient);
}

std::string choose_experiment(MlflowClient& client, const std::optional<std::string>& named,
                              const std::string& fallback) {
  if (named) return experiment_called(client, *named);
  const auto name = environment("MLFLOW_EXPERIMENT_NAME");
  const auto id = environment("MLFLOW_EXPERIMENT_ID");
  if (!id) return experiment_called(client, name.value_or(fallback));
  Json experiment;
  try {
    experiment = client.get("experiments/get", "experiment_id", *id).at("experiment");
  } catch (const TrackerFault& fault) {
    if (fault.kind != TrackerFault::Kind::Refusal) throw;
    throw TrackerFault(fmt::format("for experiment {} of MLFLOW_EXPERIMENT_ID, {}", *id, fault.what()));
  }
  if (name && experiment.at("name") != *name)
    throw TrackerFault("MLFLOW_EXPERIMENT_ID and MLFLOW_EXPERIMENT_NAME are different experiments; unset one");
  return *id;
}

}  // namespace finetune
