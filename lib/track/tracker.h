#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/json.h"
#include "hub/http_client.h"

namespace finetune {

// A failure to update MLflow. The message never holds a credential.
struct TrackerFault : std::runtime_error {
  enum class Kind {
    Lasting,
    Transient,  // another try may succeed
    Refusal,    // the server refuses what the request holds or names
    Waiting,    // a trial waits for its sweep's MLflow run
  };

  explicit TrackerFault(const std::string& message, Kind kind = Kind::Lasting, std::string code = "")
      : std::runtime_error(message), kind(kind), code(std::move(code)) {}
  Kind kind;
  std::string code;  // MLflow's error_code, if the server gave one
};

// MLFLOW_TRACKING_URI. Anything but a server's URL is a ConfigError.
std::string mlflow_uri();

// Requests to the tracking server, with the credentials and the workspace in MLflow's variables. Redirects are not
// followed. Any failure is a TrackerFault.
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
  Json send(const char* verb, const std::string& path, const std::string& body);

  std::string uri_;
  std::function<bool()> abandoned_;
  http::Client client_;
};

// The id of the experiment for a new run: the `named` experiment, else the experiment in MLFLOW_EXPERIMENT_NAME or
// MLFLOW_EXPERIMENT_ID, else `fallback`. A name that the server lacks is created.
std::string choose_experiment(MlflowClient& client, const std::optional<std::string>& named,
                              const std::string& fallback);

// Mirrors a directory to MLflow from a thread of its own, which reads the files that training writes anyway. So
// training never waits for MLflow, and a fault costs only a warning.
class Tracker {
 public:
  enum class Outcome { Finished, Interrupted, Failed };

  // `experiment` is --experiment_name.
  Tracker(fs::path directory, std::optional<std::string> experiment);
  ~Tracker() { finish(); }

  // Waits a bounded time for the rest to be sent, and returns whether everything was sent.
  bool finish();
  // As finish(), for a sweep's trial that has ended and has no Tracker. A trial that MLflow has in full is left alone.
  static bool finish_trial(const fs::path& directory, Outcome outcome);

  Outcome outcome = Outcome::Failed;  // set before finish()

 private:
  using Clock = std::chrono::steady_clock;

  void mirror(const fs::path& directory, const std::optional<std::string>& experiment);

  std::mutex mutex_;
  std::condition_variable woken_;
  std::atomic<Clock::time_point> deadline_ = Clock::time_point::max();  // set by finish()
  std::atomic<bool> failing_ = false;
  bool whole_ = false;
  MlflowClient client_;
  std::thread thread_;
};

}  // namespace finetune
