#include "track/mlflow_run.h"

#include <chrono>
#include <fstream>

#include "base/strings.h"
#include "report/scalars.h"

namespace finetune {
namespace {

constexpr int kStateVersion = 1;
constexpr const char* kStateFile = "mlflow.json";
// The server's limits.
constexpr size_t kMostMetrics = 900;
constexpr size_t kMostParameters = 100;
constexpr size_t kMostValueBytes = 6000;

int64_t now_ms() {
  return std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::system_clock::now().time_since_epoch())
      .count();
}

// MLflow refuses a whole batch for one name with other characters.
std::string tracked_name(std::string name) {
  std::ranges::replace_if(
      name,
      [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '/' && letter != '.' && letter != '-'; },
      '_');
  return name.substr(0, 250);
}

Json metric(const std::string& name, double value, int64_t step, int64_t time) {
  return {{"key", tracked_name(name)}, {"value", value}, {"step", step}, {"timestamp", time}};
}

}  // namespace

void MlflowRun::catch_up() {
  if (state_.is_null()) open();
  if (!state_.value("described", false)) send_parameters();
  send_metrics();
}

void MlflowRun::open() {
  const Json saved = fs::exists(directory_ / kStateFile) ? read_json(directory_ / kStateFile) : Json();
  if (saved.is_null()) return create();
  if (saved.at("format_version") > kStateVersion)
    throw TrackerFault(fmt::format("{} is from a later release", kStateFile));
  try {
    client_.post("runs/update", {{"run_id", saved.at("run_id")}, {"status", "RUNNING"}});
    state_ = saved;
  } catch (const TrackerFault& fault) {
    // It was deleted, or this is another server.
    if (fault.code != "RESOURCE_DOES_NOT_EXIST" && fault.code != "INVALID_PARAMETER_VALUE") throw;
    create();
  }
}

void MlflowRun::create() {
  const fs::path whole = fs::canonical(directory_);
  Json tags = Json::array({{{"key", "finetune.run_directory"}, {"value", whole.string()}}});
  std::string experiment;
  if (fs::exists(whole.parent_path() / "sweep.json")) {
    if (!fs::exists(whole.parent_path() / kStateFile))
      throw TrackerFault("it has no run for the sweep yet", "NO_PARENT");
    const Json parent = read_json(whole.parent_path() / kStateFile);
    tags.push_back({{"key", "mlflow.parentRunId"}, {"value", parent.at("run_id")}});
    experiment = parent.at("experiment_id");
  } else {
    experiment = find_experiment();
  }
  const Json info = client_
                        .post("runs/create", {{"experiment_id", experiment},
                                              {"run_name", whole.filename().string()},
                                              {"start_time", now_ms()},
                                              {"tags", tags}})
                        .at("run")
                        .at("info");
  state_ = {{"format_version", kStateVersion},
            {"run_id", info.at("run_id")},
            {"experiment_id", experiment},
            {"artifact_uri", info.at("artifact_uri")}};
  save();
}

std::string MlflowRun::find_experiment() {
  try {
    return client_.post("experiments/create", {{"name", experiment_}}).at("experiment_id");
  } catch (const TrackerFault& fault) {
    if (fault.code.empty()) throw;
    return client_.get("experiments/get-by-name", "experiment_name", experiment_).at("experiment").at("experiment_id");
  }
}

// MLflow's parameters cannot change, so a resumed run keeps those of its first start.
void MlflowRun::send_parameters() {
  if (!fs::exists(directory_ / "description.json")) return;
  Json parameters = Json::array();
  for (const auto& [key, value] : flatten_settings(read_json(directory_ / "description.json").at("config"))) {
    const std::string text = value.is_string() ? value.get<std::string>() : dump_json(value);
    parameters.push_back({{"key", tracked_name(key)}, {"value", utf8_prefix(text, kMostValueBytes)}});
    if (parameters.size() == kMostParameters) send("params", std::exchange(parameters, Json::array()));
  }
  send("params", parameters);
  state_["described"] = true;
  save();
}

// By the events' times, not by their place in the file, which a resumed run cuts back to its checkpoint.
void MlflowRun::send_metrics() {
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

void MlflowRun::finish(const std::string& status) {
  catch_up();
  if (fs::exists(directory_ / "summary.json")) {
    const Json summary = read_json(directory_ / "summary.json");
    Json scores = Json::array();
    for (const auto& [name, value] : scores_of(summary))
      scores.push_back(metric("final/" + name, value, summary.at("updates"), now_ms()));
    send("metrics", scores);
  }
  client_.post("runs/update", {{"run_id", state_["run_id"]}, {"status", status}, {"end_time", now_ms()}});
  for (const char* name : {"report.html", "config.yaml", "summary.json", "results.csv", "best_config.yaml"}) {
    if (fs::exists(directory_ / name)) client_.upload(state_["artifact_uri"], name, read_file(directory_ / name));
  }
}

void MlflowRun::send(const char* kind, const Json& items) {
  if (!items.empty()) client_.post("runs/log-batch", {{"run_id", state_["run_id"]}, {kind, items}});
}

void MlflowRun::save() const { write_json(directory_ / kStateFile, state_); }

}  // namespace finetune
