#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>

#include "base/json.h"

namespace finetune {

// Its text holds no credential.
struct TrackerFault : std::runtime_error {
  enum class Kind {
    Lasting,
    Passing,  // another try may not meet it
    Refusal,  // of what the request holds or names
    Waiting,  // a trial's, for the run of its sweep
  };

  explicit TrackerFault(const std::string& message, Kind kind = Kind::Lasting, std::string code = "")
      : std::runtime_error(message), kind(kind), code(std::move(code)) {}
  Kind kind;
  std::string code;  // MLflow's error_code, if the server gave one
};

// A ConfigError unless MLFLOW_TRACKING_URI names a server.
std::string mlflow_uri();

// Requests to that server, with the credentials and the workspace in MLflow's variables. Redirects are not followed, so
// that those go nowhere else. Any failure is a TrackerFault.
class MlflowClient {
 public:
  // A request ends early once `abandoned` holds.
  explicit MlflowClient(std::function<bool()> abandoned);

  // `method` is below api/2.0/mlflow, such as runs/create.
  Json post(const std::string& method, const Json& body) { return send("POST", "mlflow/" + method, dump_json(body)); }
  Json get(const std::string& method, const std::string& name, const std::string& value);
  // `artifacts` is a run's artifact_uri.
  void upload(const std::string& artifacts, const std::string& name, const std::string& content);

 private:
  std::string escape(std::string_view text) const;
  Json send(const char* verb, const std::string& path, const std::string& body);

  std::string uri_;
  std::function<bool()> abandoned_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace finetune
