#include "track/mlflow_run.h"

#include <chrono>
#include <fstream>
#include <set>

#include "base/log.h"
#include "base/strings.h"
#include "report/scalars.h"
#include "track/mlflow_experiment.h"

namespace finetune {
namespace {

using FaultKind = TrackerFault::Kind;

constexpr int kStateVersion = 1;
constexpr const char* kStateFile = "mlflow.json";
// The server's limits.
constexpr size_t kMostMetrics = 900;
constexpr size_t kMostParameters = 100;
constexpr size_t kMostNameBytes = 240;  // of 250, which leaves room for a number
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
  return name.substr(0, kMostNameBytes);
}

Json metric(const std::string& name, double value, int64_t step, int64_t time) {
  return {{"key", tracked_name(name)}, {"value", value}, {"step", step}, {"timestamp", time}};
}

// Keys that are the user's own, such as patterns, may differ only in characters that MLflow lacks. It reads a slash as
// part of a path, and refuses those that are not in normal form.
std::vector<Json> parameters_of(const Json& config) {
  std::vector<Json> parameters;
  std::set<std::string> taken;
  for (const auto& [key, value] : flatten_settings(config)) {
    std::string stem = tracked_name(key);
    std::ranges::replace(stem, '/', '_');
    std::string name = stem;
    for (int number = 2; !taken.insert(name).second; ++number) name = fmt::format("{}-{}", stem, number);
    const std::string text = value.is_string() ? value.get<std::string>() : dump_json(value);
    parameters.push_back({{"key", name}, {"value", utf8_prefix(text, kMostValueBytes)}});
  }
  return parameters;
}

}  // namespace

void MlflowRun::catch_up() {
  if (state_.is_null()) open();
  if (!state_.value("described", false)) send_parameters();
  send_metrics();
}

Json MlflowRun::read_state() const {
  Json saved = fs::exists(directory_ / kStateFile) ? read_json(directory_ / kStateFile) : Json();
  if (!saved.is_null() && saved.at("format_version") > kStateVersion)
    throw TrackerFault(fmt::format("{} is from a later release", kStateFile));
  return saved;
}

// Null if the run was never made, or was deleted, or this is another server.
Json MlflowRun::info_of(const Json& state) try {
  if (state.is_null()) return {};
  const Json info = client_.get("runs/get", "run_id", state.at("run_id")).at("run").at("info");
  return info.value("lifecycle_stage", "") == "deleted" ? Json() : info;
} catch (const TrackerFault& fault) {
  if (fault.kind != FaultKind::Refusal) throw;
  return {};
}

bool MlflowRun::has_ended(const std::string& status) { return info_of(read_state())["status"] == status; }

void MlflowRun::open() {
  const Json saved = read_state();
  if (info_of(saved).is_null()) return create();
  client_.post("runs/update", {{"run_id", saved.at("run_id")}, {"status", "RUNNING"}});
  state_ = saved;
}

void MlflowRun::create() {
  const fs::path whole = fs::canonical(directory_);
  Json tags = Json::array({{{"key", "finetune.run_directory"}, {"value", whole.string()}}});
  std::string experiment;
  if (fs::exists(whole.parent_path() / "sweep.json")) {
    if (!fs::exists(whole.parent_path() / kStateFile))
      throw TrackerFault("it has no run for the sweep yet", FaultKind::Waiting);
    const Json parent = read_json(whole.parent_path() / kStateFile);
    tags.push_back({{"key", "mlflow.parentRunId"}, {"value", parent.at("run_id")}});
    experiment = parent.at("experiment_id");
  } else {
    experiment = choose_experiment(client_, experiment_, fs::exists(whole / "sweep.json") ? "hyperopt" : "experiment");
  }
  const Json request = {
      {"experiment_id", experiment}, {"run_name", whole.filename().string()}, {"start_time", now_ms()}, {"tags", tags}};
  Json info;
  try {
    info = client_.post("runs/create", request).at("run").at("info");
  } catch (const TrackerFault& fault) {
    if (fault.kind == FaultKind::Refusal) require_active_experiment(client_, experiment);
    throw;
  }
  state_ = {{"format_version", kStateVersion},
            {"run_id", info.at("run_id")},
            {"experiment_id", experiment},
            {"artifact_uri", info.at("artifact_uri")}};
  offset_ = 0;
  save();
}

// MLflow's parameters cannot change, so a resumed run keeps those of its first start.
void MlflowRun::send_parameters() {
  if (!fs::exists(directory_ / "description.json")) return;
  const std::vector<std::string> refused =
      send_accepted(parameters_of(read_json(directory_ / "description.json").at("config")));
  if (!refused.empty())
    log::warning("MLflow refuses these parameters, which its run has in config.yaml instead: {}.", join(refused));
  state_["described"] = true;
  save();
}

// Gives the keys of the others. One parameter that is refused fails its whole batch, so such a batch is halved.
std::vector<std::string> MlflowRun::send_accepted(std::span<const Json> parameters) {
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
  const Json end = {{"status", status}, {"end_time", now_ms()}};
  try {
    send_results();
  } catch (const TrackerFault& fault) {
    // A server that will never take them should not show the run as running.
    if (fault.kind != FaultKind::Passing) post("runs/update", end);
    throw;
  }
  post("runs/update", end);
}

// The scores bear the last event's time, so that MLflow keeps one copy however often they are sent.
void MlflowRun::send_results() {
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

void MlflowRun::send(const char* kind, const Json& items) {
  if (!items.empty()) post("runs/log-batch", {{kind, items}});
}

// A run that is deleted meanwhile is made again by the next try, as it would be by --resume.
void MlflowRun::post(const std::string& method, Json body) try {
  body["run_id"] = state_["run_id"];
  client_.post(method, body);
} catch (const TrackerFault& fault) {
  if (fault.kind != FaultKind::Refusal || !info_of(state_).is_null()) throw;
  state_ = nullptr;
  throw TrackerFault("its run was deleted", FaultKind::Passing);
}

void MlflowRun::save() const { write_json(directory_ / kStateFile, state_); }

}  // namespace finetune
