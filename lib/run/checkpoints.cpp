#include "run/checkpoints.h"

#include "base/error.h"
#include "base/log.h"

namespace finetune {
namespace {

constexpr std::string_view kPrefix = "update-";
constexpr size_t kKept = 2;

std::string checksum(const std::string& state, const NamedTensors& tensors) {
  return safetensors_sha256(tensors, {{"state", state}});
}

}  // namespace

// A file that cannot be read may be sound, so that is the machine's failure, where damage is an InputError.
Checkpoint open_checkpoint(const fs::path& path) {
  try {
    const MappedFile readable(path);
  } catch (const InputError& error) {
    throw MachineError("{}", error.what());
  }
  const SafetensorsFile file(path);
  Metadata metadata = file.metadata();
  const int64_t version = std::strtol(metadata["format_version"].c_str(), nullptr, 10);
  if (version > Checkpoints::kVersion) {
    throw ConfigError("{}: its format is version {}, and this program reads up to {}. Resume with a newer finetune.",
                      path.string(), metadata["format_version"], Checkpoints::kVersion);
  }
  if (metadata["sha256"] != checksum(metadata["state"], file.tensors())) {
    throw InputError("{}: its checksum is wrong", path.string());
  }
  try {
    return {parse_state(metadata["state"], static_cast<int>(version)), file};
  } catch (const Json::exception&) {
    throw InputError("{}: its state does not fit its format's version", path.string());
  }
}

std::map<int64_t, fs::path> Checkpoints::by_update() const {
  std::map<int64_t, fs::path> files;
  if (!fs::exists(folder_)) return files;
  for (const auto& entry : fs::directory_iterator(folder_)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kPrefix) && name.ends_with(".safetensors")) {
      files[std::strtoll(name.c_str() + kPrefix.size(), nullptr, 10)] = entry.path();
    }
  }
  return files;
}

void Checkpoints::save(const TrainingState& state, const NamedTensors& tensors) const {
  const std::string text = serialize(state);
  make_directories(folder_);
  write_safetensors(
      folder_ / fmt::format("{}{:08}.safetensors", kPrefix, state.update), tensors,
      {{"format_version", std::to_string(kVersion)}, {"state", text}, {"sha256", checksum(text, tensors)}});

  const int64_t best = state.best < 0 ? -1 : state.evaluations[state.best].update;
  const std::map<int64_t, fs::path> files = by_update();
  size_t newer = files.size();
  for (const auto& [update, path] : files) {
    if (--newer >= kKept && update != best) fs::remove(path);
  }
}

std::optional<Checkpoint> Checkpoints::latest() const {
  const std::map<int64_t, fs::path> files = by_update();
  for (auto entry = files.rbegin(); entry != files.rend(); ++entry) {  // NOLINT(modernize-loop-convert)
    const fs::path& path = entry->second;
    try {
      return open_checkpoint(path);
    } catch (const InputError& error) {
      const std::string reason = error.what();
      log::warning("a damaged checkpoint is passed over, and renamed to end in .damaged: {}.",
                   reason.substr(0, reason.find(". ")));
      rename_durably(path, path.string() + ".damaged");
    }
  }
  return std::nullopt;
}

}  // namespace finetune
