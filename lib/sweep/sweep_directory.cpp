#include "sweep/sweep_directory.h"

#include "base/error.h"
#include "base/log.h"
#include "config/dump.h"
#include "config/former_defaults.h"
#include "config/load.h"
#include "run/run_directory.h"

namespace finetune {
namespace {

Config stored_config(const TrialFiles& trial) { return check_config({.file = trial.config, .trained = true}).config; }

// The file is resolved again, since it may lack settings that were added later.
bool holds_settings(const TrialFiles& trial, const Config& config, const Json& former) {
  const std::string resolved = config_to_yaml(config);
  if (read_file(trial.config) == resolved) return true;
  Config stored = stored_config(trial);
  replace_defaults(stored, former);
  stored.preprocessing.encoding = config.preprocessing.encoding;  // the rows' hash shows whether it is right
  return config_to_yaml(stored) == resolved;
}

// sweep.json in today's version. Version 2 added `former_defaults`, by trial.
Json read_marker(const fs::path& file) {
  Json marker = fs::exists(file) ? read_json(file) : Json{{"format_version", SweepDirectory::kVersion}};
  const int version = marker.value("format_version", 0);
  if (version > SweepDirectory::kVersion) {
    throw ConfigError("{}: its format is newer than version {}. Resume with a newer finetune.", file.string(),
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
  if (fs::exists(path_ / "description.json") || (fs::exists(marker) && !resume)) {
    throw ConfigError("{}: it already holds a {}.", path_.string(),
                      fs::exists(marker) ? "sweep. Pass --resume to continue that, or choose another --run_directory"
                                         : "run. Choose another --run_directory");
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

}  // namespace finetune
