#include "track/tracker.h"

#include <csignal>
#include <fstream>
#include <set>
#include <span>

#include "base/log.h"
#include "base/strings.h"
#include "report/report.h"

namespace finetune {
namespace {

using FaultKind = TrackerFault::Kind;

constexpr int kStateVersion = 1;
constexpr const char* kStateFile = "mlflow.json";
// The server's limits.
constexpr size_t kMostMetrics = 900;
constexpr size_t kMostParameters = 100;
constexpr size_t kMostNameBytes = 240;  // of 250, which leaves space for a number
constexpr size_t kMostValueBytes = 6000;

int64_t now_ms() { return std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1); }

// MLflow refuses a whole batch for one name with other characters.
std::string tracked_name(std::string name) {
  std::ranges::replace_if(
      name,
      [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '/' && letter != '.' && letter != '-'; },
      '_');
  return name.substr(0, kMostNameBytes);
}

Json metric(const std::string& name, double value, int64_t step, int64_t time) {
  return {{"key", tracked_name(name)}, {"value", value}, {"step", step}, {"timestamp", time}};
}

// The user's own keys, such as patterns, may differ only in characters that MLflow lacks, and are then numbered. MLflow
// reads a name with a slash as a path, and refuses a path that is not in normal form.
std::vector<Json> parameters_of(const Json& config) {
  std::vector<Json> parameters;
  std::set<std::string> taken;
  for (const auto& [key, value] : flatten_settings(config)) {
    std::string stem = tracked_name(key);
    std::ranges::replace(stem, '/', '_');
    std::string name = stem;
    for (int number = 2; !taken.insert(name).second; ++number) name = fmt::format("{}-{}", stem, number);
    const std::string text = json_as_text(value);
    parameters.push_back({{"key", name}, {"value", utf8_prefix(text, kMostValueBytes)}});
  }
  return parameters;
}

// The MLflow run that mirrors the directory of a run or a sweep. The directory's mlflow.json records what has been
// sent, so that a resumed run continues the same MLflow run, and what the server missed while down is sent later.
class MlflowRun {
 public:
  MlflowRun(MlflowClient& client, fs::path directory, std::optional<std::string> experiment)
      : client_(client), directory_(std::move(directory)), experiment_(std::move(experiment)) {}

  // Sends what is new. May be called again after a TrackerFault.
  void catch_up() {
    if (state_.is_null()) open();
    if (!state_.value("described", false)) send_parameters();
    send_metrics();
  }

  // `status` is FINISHED, FAILED or KILLED. The status is sent last, so an MLflow run that has ended is complete.
  void finish(const std::string& status) {
    catch_up();
    const Json end = {{"status", status}, {"end_time", now_ms()}};
    try {
      send_results();
    } catch (const TrackerFault& fault) {
      // A server that will never take the results should not show the run as running.
      if (fault.kind != FaultKind::Transient) post("runs/update", end);
      throw;
    }
    post("runs/update", end);
  }

  bool has_ended(const std::string& status) { return info_of(read_state())["status"] == status; }

 private:
  Json read_state() const {
    Json saved = fs::exists(directory_ / kStateFile) ? read_json(directory_ / kStateFile) : Json();
    if (!saved.is_null() && saved.at("format_version") > kStateVersion)
      throw TrackerFault(fmt::format("{} is from a later release", kStateFile));
    return saved;
  }

  // Null if the run was never made, or was deleted, or this is another server.
  Json info_of(const Json& state) try {
    if (state.is_null()) return {};
    const Json info = client_.get("runs/get", "run_id", state.at("run_id")).at("run").at("info");
    return info.value("lifecycle_stage", "") == "deleted" ? Json() : info;
  } catch (const TrackerFault& fault) {
    if (fault.kind != FaultKind::Refusal) throw;
    return {};
  }

  void open() {
    const Json saved = read_state();
    if (info_of(saved).is_null()) return create();
    client_.post("runs/update", {{"run_id", saved.at("run_id")}, {"status", "RUNNING"}});
    state_ = saved;
  }

  void create() {
    const fs::path whole = fs::canonical(directory_);
    Json tags = Json::array({{{"key", "finetune.run_directory"}, {"value", whole.string()}}});
    std::string experiment;
    if (fs::exists(whole.parent_path() / "sweep.json")) {
      if (!fs::exists(whole.parent_path() / kStateFile))
        throw TrackerFault("the sweep has no MLflow run yet", FaultKind::Waiting);
      const Json parent = read_json(whole.parent_path() / kStateFile);
      tags.push_back({{"key", "mlflow.parentRunId"}, {"value", parent.at("run_id")}});
      experiment = parent.at("experiment_id");
    } else {
      experiment =
          choose_experiment(client_, experiment_, fs::exists(whole / "sweep.json") ? "hyperopt" : "experiment");
    }
    const Json request = {{"experiment_id", experiment},
                          {"run_name", whole.filename().string()},
                          {"start_time", now_ms()},
                          {"tags", tags}};
    Json info;
    try {
      info = client_.post("runs/create", request).at("run").at("info");
    } catch (const TrackerFault& fault) {
      if (fault.kind != FaultKind::Refusal) throw;
      const Json found = client_.get("experiments/get", "experiment_id", experiment).at("experiment");
      if (found.value("lifecycle_stage", "") != "deleted") throw;
      throw TrackerFault(fmt::format(
          "the experiment {} is deleted; restore it with `mlflow experiments restore --experiment-id {}`, or pass "
          "another --experiment_name beside --run_directory",
          dump_json(found.at("name")), experiment));
    }
    state_ = {{"format_version", kStateVersion},
              {"run_id", info.at("run_id")},
              {"experiment_id", experiment},
              {"artifact_uri", info.at("artifact_uri")}};
    offset_ = 0;
    save();
  }

  // MLflow's parameters cannot change, so a resumed run keeps the parameters of its first start.
  void send_parameters() {
    if (!fs::exists(directory_ / "description.json")) return;
    const std::vector<std::string> refused =
        send_accepted(parameters_of(read_json(directory_ / "description.json").at("config")));
    if (!refused.empty())
      log::warning("MLflow refuses these parameters, which are in the artifact config.yaml instead: {}.",
                   join(refused));
    state_["described"] = true;
    save();
  }

  // Returns the keys that the server refuses. One refused parameter fails its whole batch, so such a batch is halved.
  std::vector<std::string> send_accepted(std::span<const Json> parameters) {
    if (parameters.size() <= kMostParameters) {
      try {
        send("params", std::vector(parameters.begin(), parameters.end()));
        return {};
      } catch (const TrackerFault& fault) {
        if (fault.kind != FaultKind::Refusal) throw;
        if (parameters.size() == 1) return {parameters[0].at("key").get<std::string>()};
      }
    }
    std::vector<std::string> refused = send_accepted(parameters.first(parameters.size() / 2));
    std::ranges::move(send_accepted(parameters.subspan(parameters.size() / 2)), std::back_inserter(refused));
    return refused;
  }

  // Times, and not offsets, tell which events are new, because a resumed run cuts the file back to its checkpoint.
  void send_metrics() {
    std::ifstream file(directory_ / "metrics.jsonl", std::ios::binary);
    file.seekg(offset_);
    for (bool more = true; more;) {
      Json batch = Json::array();
      int64_t offset = offset_;
      double latest = state_.value("sent_until", 0.0);
      for (std::string line; batch.size() < kMostMetrics && (more = std::getline(file, line) && !file.eof());) {
        offset += std::ssize(line) + 1;
        const Json event = Json::parse(line, nullptr, /*allow_exceptions=*/false);
        if (!event.contains("time") || !event.contains("update") || event["time"] <= state_.value("sent_until", 0.0))
          continue;
        latest = std::max(latest, event["time"].get<double>());
        for (const auto& [name, value] : scalars_of(event))
          batch.push_back(metric(name, value, event["update"], std::llround(1000 * event["time"].get<double>())));
      }
      send("metrics", batch);
      offset_ = offset;
      if (batch.empty()) continue;
      state_["sent_until"] = latest;
      save();
    }
  }

  // The scores carry the last event's time, so that MLflow keeps one copy however often they are sent.
  void send_results() {
    if (fs::exists(directory_ / "summary.json")) {
      const Json summary = read_json(directory_ / "summary.json");
      const int64_t time = std::llround(1000 * state_.value("sent_until", 0.0));
      Json scores = Json::array();
      for (const auto& [name, value] : scores_of(summary))
        scores.push_back(metric("final/" + name, value, summary.at("updates"), time));
      send("metrics", scores);
    }
    for (const char* name : {"report.html", "config.yaml", "summary.json", "results.csv", "best_config.yaml"}) {
      if (fs::exists(directory_ / name)) client_.upload(state_["artifact_uri"], name, read_file(directory_ / name));
    }
  }

  void send(const char* kind, const Json& items) {
    if (!items.empty()) post("runs/log-batch", {{kind, items}});
  }

  // A run that is deleted meanwhile is made again by the next try, as it would be by --resume.
  void post(const std::string& method, Json body) try {
    body["run_id"] = state_["run_id"];
    client_.post(method, body);
  } catch (const TrackerFault& fault) {
    if (fault.kind != FaultKind::Refusal || !info_of(state_).is_null()) throw;
    state_ = nullptr;
    throw TrackerFault("the MLflow run was deleted", FaultKind::Transient);
  }

  void save() const { write_json(directory_ / kStateFile, state_); }

  MlflowClient& client_;
  fs::path directory_;
  std::optional<std::string> experiment_;  // --experiment_name
  Json state_;                             // mlflow.json, once the run is open
  int64_t offset_ = 0;                     // bytes of metrics.jsonl that have been read
};

constexpr std::chrono::seconds kBetweenRounds(3);
constexpr std::chrono::milliseconds kFirstPause(125);  // between tries of the last round; doubles with each
constexpr std::chrono::seconds kLastWait(10);
constexpr std::chrono::seconds kLastWaitInHaste(2);  // for a tracker that is failing, or under a scheduler's deadline

const char* mlflow_status(Tracker::Outcome outcome) {
  if (outcome == Tracker::Outcome::Finished) return "FINISHED";
  return outcome == Tracker::Outcome::Interrupted ? "KILLED" : "FAILED";
}

// Any exception but a TrackerFault comes from JSON of the wrong shape, and may quote the server's answer.
TrackerFault as_fault(const std::exception& error) {
  const auto* fault = dynamic_cast<const TrackerFault*>(&error);
  return fault != nullptr ? *fault : TrackerFault("the server's answer, or mlflow.json, cannot be used");
}

// No round follows, so a transient fault is tried again until the deadline.
bool last_round(const fs::path& directory, std::chrono::steady_clock::time_point deadline,
                const std::function<void()>& send) {
  for (auto pause = kFirstPause;; pause *= 2) {
    try {
      send();
      return true;
    } catch (const std::exception& error) {
      if (as_fault(error).kind != FaultKind::Transient || std::chrono::steady_clock::now() + pause > deadline) {
        log::warning(
            "MLflow lacks some of {}: {}. The directory has everything, and --resume --mlflow then sends the rest.",
            directory.string(), as_fault(error).what());
        return false;
      }
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace

Tracker::Tracker(fs::path directory, std::optional<std::string> experiment)
    : client_([this] { return Clock::now() > deadline_.load(); }),
      thread_(&Tracker::mirror, this, std::move(directory), std::move(experiment)) {
  for (const char* name : {"MLFLOW_RUN_ID", "MLFLOW_TRACKING_AUTH", "MLFLOW_TRACKING_AWS_SIGV4",
                           "MLFLOW_TRACKING_CLIENT_CERT_PATH", "MLFLOW_TRACKING_INSECURE_TLS"}) {
    if (environment(name)) log::warning("{} is not supported, so --mlflow works as if it were unset.", name);
  }
}

bool Tracker::finish() {
  if (!thread_.joinable()) return whole_;
  {
    const std::scoped_lock lock(mutex_);
    deadline_ = Clock::now() + (failing_ || outcome == Outcome::Interrupted ? kLastWaitInHaste : kLastWait);
  }
  woken_.notify_one();
  thread_.join();
  return whole_;
}

bool Tracker::finish_trial(const fs::path& directory, Outcome outcome) {
  const Clock::time_point deadline = Clock::now() + kLastWait;
  MlflowClient client([&] { return Clock::now() > deadline; });
  MlflowRun run(client, directory, std::nullopt);
  return last_round(directory, deadline, [&] {
    if (!run.has_ended(mlflow_status(outcome))) run.finish(mlflow_status(outcome));
  });
}

void Tracker::mirror(const fs::path& directory, const std::optional<std::string>& experiment) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);

  MlflowRun run(client_, directory, experiment);
  const auto ended = [&] { return deadline_.load() != Clock::time_point::max(); };
  while (!ended()) {
    try {
      run.catch_up();
      failing_ = false;
    } catch (const std::exception& error) {
      if (as_fault(error).kind != FaultKind::Waiting && !failing_.exchange(true) && !ended())
        log::warning("MLflow is not up to date: {}. Training goes on, and sending is tried again.",
                     as_fault(error).what());
    }
    std::unique_lock lock(mutex_);
    woken_.wait_for(lock, kBetweenRounds, ended);
  }
  whole_ = last_round(directory, deadline_, [&] { run.finish(mlflow_status(outcome)); });
}

}  // namespace finetune
