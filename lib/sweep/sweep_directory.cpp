#include "sweep/sweep_directory.h"

#include "base/error.h"
#include "base/log.h"
#include "config/dump.h"
#include "config/load.h"

namespace finetune {
namespace {

// The file is resolved again, since one from an earlier release lacks the settings that were added later.
bool holds_settings(const TrialFiles& trial, std::string resolved) {
  if (read_file(trial.config) == resolved) return true;
  const std::string stored = config_to_yaml(check_config({.file = trial.config}).config);
  if (stored == resolved || read_json(trial.run / "description.json").contains("rows_hash")) return stored == resolved;
  // The first release kept only one of the line breaks that end a quoted text.
  for (size_t at = 0; (at = resolved.find(R"(\n\n")")) != std::string::npos;) resolved.erase(at, 2);
  if (stored == resolved)
    log::warning("{} ran on other tokens: an earlier release dropped a text's final line breaks.", trial.name);
  return stored == resolved;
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

SweepDirectory::SweepDirectory(const fs::path& path, const std::vector<std::string>& configs, bool resume)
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
  if (fs::exists(marker) && read_json(marker).value("format_version", 0) > kVersion) {
    throw ConfigError("{}: its format is newer than version {}. Resume with a newer finetune.", marker.string(),
                      kVersion);
  }
  for (size_t index = 0; index < configs.size(); ++index) {
    const TrialFiles& trial = trials_.emplace_back(path_, index);
    if (trial.summary() && !holds_settings(trial, configs[index])) {
      throw ConfigError(
          "cannot resume: {} finished with other settings, which are in {}. Restore them, or start a new sweep.",
          trial.name, trial.config.string());
    }
  }
  make_directories(path_ / "trials");
  for (size_t index = 0; index < configs.size(); ++index) {
    write_file(trials_[index].config, configs[index]);
    // A trial that diverged before its first checkpoint left an adapter, which a run would refuse to replace.
    const fs::path model = trials_[index].run / "model";
    const std::string failure = trials_[index].failure().value_or("");
    if (failure.starts_with("training diverged") && !fs::exists(model / "training_checkpoints"))
      fs::remove_all(trials_[index].run);
    fs::remove(trials_[index].error);
  }
  write_json(marker, {{"format_version", kVersion}, {"trials", configs.size()}});
}

}  // namespace finetune
