#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <set>
#include <thread>

#include "base/log.h"
#include "base/strings.h"
#include "config/dump.h"
#include "dist/launcher.h"
#include "dist/rank.h"
#include "run/run_directory.h"
#include "sweep/sweep.h"

namespace finetune {

namespace {

Config stored_config(const TrialFiles& trial) { return check_config({.file = trial.config, .trained = true}).config; }

// The stored config is resolved again, since it may lack settings that were added later.
bool holds_settings(const TrialFiles& trial, const Config& config, const Json& former) {
  const std::string resolved = config_to_yaml(config);
  if (read_file(trial.config) == resolved) return true;
  Config stored = stored_config(trial);
  replace_defaults(stored, former);
  stored.preprocessing.encoding = config.preprocessing.encoding;  // the rows' hash catches a wrong encoding
  return config_to_yaml(stored) == resolved;
}

// Reads sweep.json, and migrates it to the current version. Version 2 added `former_defaults`, by trial.
Json read_marker(const fs::path& file) {
  Json marker =
      fs::exists(file) ? read_json(file) : Json{{"format_version", SweepDirectory::kVersion}, {"inherits", true}};
  const int version = marker.value("format_version", 0);
  if (version > SweepDirectory::kVersion) {
    throw ConfigError("{}: the format is newer than version {}. Resume with a newer finetune.", file.string(),
                      SweepDirectory::kVersion);
  }
  for (size_t index = 0; version < 2 && index < marker.value("trials", size_t{0}); ++index) {
    marker["former_defaults"].push_back(former_defaults(result_settings(stored_config({file.parent_path(), index}))));
  }
  marker["format_version"] = SweepDirectory::kVersion;
  return marker;
}

void share_split(std::vector<Config>& configs, int64_t seed) {
  if (std::ranges::count(configs, configs[0].random_seed, &Config::random_seed) == std::ssize(configs)) return;
  for (Config& config : configs) config.preprocessing.split.seed = config.preprocessing.split.seed.value_or(seed);
}

constexpr const char* kPlaceVariable = "FINETUNE_SWEEP_WORKER";

// Names the trial that the slot's worker is running, or ran last.
fs::path current_trial_file(const fs::path& sweep, int slot) {
  return sweep / "trials" / fmt::format(".slot_{}", slot);
}

// Marks the dead worker's trial as failed. Returns whether work was left, so that a new worker is needed.
bool blame_trial(const SweepDirectory& directory, int slot, const std::string& failure) {
  const fs::path current = current_trial_file(directory.path(), slot);
  if (!fs::exists(current)) return false;
  const TrialFiles& trial = directory.trials().at(std::stoul(read_file(current)));
  fs::remove(current);
  if (!trial.settled()) write_file(trial.error, failure);
  return true;
}

// Polls the worker, and kills it if it has been stopped for too long. The worker's trial then fails.
bool needs_replacing(const SweepDirectory& directory, Worker& worker, double now, double stall_timeout, bool stopping) {
  worker.poll(now);
  if (!worker.running())
    return !stopping && blame_trial(directory, worker.rank(), "the trial's process died: " + worker.outcome().message);
  if (now - worker.stopped_since().value_or(now) <= stall_timeout) return false;
  log::warning("worker {} has been stopped for {:g} s (--stall_timeout), and is killed.", worker.rank(), stall_timeout);
  worker.signal(SIGKILL);
  if (stopping) return false;
  blame_trial(directory, worker.rank(), "the trial's process was stopped or frozen");
  return true;
}

}  // namespace

TrialFiles::TrialFiles(const fs::path& sweep, size_t index)
    : name(fmt::format("trial_{}", index)),
      run(sweep / name),
      config(sweep / "trials" / (name + ".yaml")),
      log(sweep / "trials" / (name + ".log")),
      error(sweep / "trials" / (name + ".error")),
      claim(sweep / "trials" / (name + ".lock")) {}

std::optional<OrderedJson> TrialFiles::summary() const {
  if (!fs::exists(run / "summary.json")) return std::nullopt;
  OrderedJson content = OrderedJson::parse(read_file(run / "summary.json"), nullptr, /*allow_exceptions=*/false);
  if (!content.is_object() || (content["status"] != "finished" && content["status"] != "stopped_early"))
    return std::nullopt;
  return content;
}

std::optional<std::string> TrialFiles::failure() const {
  return fs::exists(error) ? std::optional(read_file(error)) : std::nullopt;
}

SweepDirectory::SweepDirectory(const fs::path& path, std::vector<Config> configs, int64_t seed, bool resume)
    : path_(fs::weakly_canonical(fs::absolute(path))) {
  const fs::path marker = path_ / "sweep.json";
  make_directories(path_);
  lock_ = FileLock::try_acquire(path_ / ".lock");
  if (!lock_)
    throw ConfigError("{}: another sweep is writing there. Wait for it, or choose another --run_directory.",
                      path_.string());
  if (fs::exists(path_ / "description.json"))
    throw ConfigError("{} already holds a run. Choose another --run_directory.", path_.string());
  if (fs::exists(marker) && !resume) {
    throw ConfigError("{} already holds a sweep. Pass --resume to continue it, or choose another --run_directory.",
                      path_.string());
  }
  Json content = read_marker(marker);
  const Json former = content.value("former_defaults", Json::array());
  if (former.empty()) share_split(configs, seed);
  for (size_t index = 0; index < configs.size(); ++index) {
    const TrialFiles& trial = trials_.emplace_back(path_, index);
    const Json own = former.empty() ? Json::object() : former[std::min(index, former.size() - 1)];
    replace_defaults(configs[index], own);
    if (trial.summary() && !holds_settings(trial, configs[index], own)) {
      throw ConfigError(
          "cannot resume: {} finished with other settings, which are in {}. Restore them, or start a new sweep.",
          trial.name, trial.config.string());
    }
  }
  make_directories(path_ / "trials");
  for (size_t index = 0; index < configs.size(); ++index) {
    write_file(trials_[index].config, config_to_yaml(configs[index]));
    if (trials_[index].failure()) RunDirectory::set_aside_unless_resumable(trials_[index].run);
    fs::remove(trials_[index].error);
  }
  content["trials"] = configs.size();
  write_json(marker, content);
}

std::optional<WorkerPlace> given_worker_place() {
  const std::optional<std::string> given = environment(kPlaceVariable);
  if (!given) return std::nullopt;
  const std::vector<std::string> fields = split(*given, ':');
  return WorkerPlace{join({fields.begin() + 3, fields.end()}, ":"), std::stoul(fields[0]), std::stoi(fields[1]),
                     std::stoi(fields[2])};
}

void work_through_trials(const WorkerPlace& place,
                         const std::function<std::optional<std::string>(const TrialFiles&)>& train,
                         const std::function<bool(const TrialFiles&)>& can_run) {
  for (const char* variable : {kPlaceVariable, kReportVariable}) unsetenv(variable);  // a worker reports through files
  prctl(PR_SET_NAME, program_invocation_short_name);
  const fs::path current = current_trial_file(place.sweep, place.slot);
  for (size_t index = 0; index < place.trials && stop_signal() == 0; ++index) {
    const TrialFiles trial(place.sweep, index);
    const std::optional<FileLock> claim = FileLock::try_acquire(trial.claim);
    if (!claim || trial.settled()) continue;
    if (!can_run(trial)) return;  // the slot's file stays, so that a new worker is started
    write_file(current, std::to_string(index));
    if (const Descriptor file{open(trial.log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)})
      dup2(file.get(), STDERR_FILENO);
    const std::optional<std::string> failure = train(trial);
    if (failure && stop_signal() == 0) write_file(trial.error, *failure);
  }
  fs::remove(current);
}

void run_workers(const SweepDirectory& directory, int slots, const std::vector<std::string>& arguments,
                 std::optional<double> seconds, double stall_timeout,
                 const std::function<void(size_t trial)>& on_settled) {
  handle_signals();
  arm_stop();
  const std::vector<TrialFiles>& trials = directory.trials();
  std::vector<std::unique_ptr<Worker>> workers(slots);
  const auto start = [&](int slot) {
    fs::remove(current_trial_file(directory.path(), slot));
    const std::string place = fmt::format("{}:{}:{}:{}", trials.size(), slot, slots, directory.path().string());
    workers[slot] = std::make_unique<Worker>(slot, arguments, Variables{{kPlaceVariable, place}}, Descriptor());
  };
  for (int slot = 0; slot < slots; ++slot) start(slot);

  const Stopwatch clock;
  AwakeClock awake;
  bool stopping = false;
  std::set<size_t> told;
  for (bool running = true; running;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    const bool must_stop = !stopping && (stop_signal() != 0 || (seconds && clock.seconds() > *seconds));
    stopping = stopping || must_stop;
    running = false;
    for (int slot = 0; slot < slots; ++slot) {
      if (must_stop) workers[slot]->signal(stop_signal() != 0 ? stop_signal() : SIGTERM);
      if (needs_replacing(directory, *workers[slot], awake.now(), stall_timeout, stopping)) start(slot);
      running = running || workers[slot]->running();
    }
    for (size_t index = 0; index < trials.size(); ++index) {
      if (told.contains(index) || !trials[index].settled()) continue;
      told.insert(index);
      on_settled(index);
    }
  }
}

}  // namespace finetune
