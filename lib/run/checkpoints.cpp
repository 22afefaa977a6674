#include "run/checkpoints.h"

#include "base/log.h"
#include "config/dump.h"

namespace finetune {

// These names are a stored format: changing a name needs a new version, and a migration in state_from_json.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GlobalBatch, rows, batches, replicas)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Evaluation, step, losses, metrics)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DataIdentity, tokens, rows, recipe)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Identity, settings, former_defaults, model, data, commit, date)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TrainingState, identity, size, step, loss_scale, steps_at_scale, loss_sum, labels,
                                   evaluations, best, rows, tokens, computed_tokens, seconds, metrics_bytes,
                                   untrained_tokens, scored_tokens)

namespace {

constexpr std::string_view kPrefix = "update-";
constexpr size_t kKept = 2;

std::string checksum(const std::string& state, const NamedTensors& tensors) {
  return safetensors_sha256(tensors, {{"state", state}});
}

// By step, the newest first.
std::map<int64_t, fs::path, std::greater<>> list_checkpoints(const fs::path& folder) {
  std::map<int64_t, fs::path, std::greater<>> files;
  if (!fs::exists(folder)) return files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kPrefix) && name.ends_with(".safetensors"))
      files[std::strtoll(name.c_str() + kPrefix.size(), nullptr, 10)] = entry.path();
  }
  return files;
}

// A stored state calls a step an update. Gives the state's fields their stored names, or their names in the structs.
Json renamed(Json state, bool for_storage) {
  const auto rename = [&](Json& object, const char* field, const char* stored) {
    const char* from = for_storage ? field : stored;
    object[for_storage ? stored : field] = object.at(from);
    object.erase(from);
  };
  rename(state, "step", "update");
  rename(state, "steps_at_scale", "updates_at_scale");
  for (Json& evaluation : state.at("evaluations")) rename(evaluation, "step", "update");
  return state;
}

}  // namespace

Json state_to_json(const TrainingState& state) { return renamed(state, /*for_storage=*/true); }

// Each migration brings the state from one version to the next.
TrainingState state_from_json(Json state, int version) {
  Json& identity = state["identity"];
  if (version < 2) identity["data"] = DataIdentity{identity["data"].get<std::string>()};
  if (version < 3)
    for (Json& evaluation : state["evaluations"]) evaluation["metrics"] = Json::object();
  if (version < 4) {
    identity["former_defaults"] = former_defaults(identity["settings"]);
    identity["settings"].update(identity["former_defaults"]);
    state["untrained_tokens"] = Json::array();
    state["scored_tokens"] = identity["data"]["tokens"];
  }
  if (constexpr const char* kKey = "prompt.image_columns"; !identity["settings"].contains(kKey))
    identity["settings"][kKey] = identity["former_defaults"][kKey] = former_defaults(Json::object())[kKey];
  return renamed(std::move(state), /*for_storage=*/false).get<TrainingState>();
}

Checkpoint open_checkpoint(const fs::path& path) {
  try {
    const MappedFile readable(path);
  } catch (const InputError& error) {
    throw MachineError("{}", error.what());
  }
  const SafetensorsFile file(path);
  Metadata metadata = file.metadata();
  const int64_t version = std::strtol(metadata["format_version"].c_str(), nullptr, 10);
  if (version > TrainingState::kVersion) {
    throw ConfigError("{}: its format is version {}, and this program reads up to {}. Resume with a newer finetune.",
                      path.string(), metadata["format_version"], TrainingState::kVersion);
  }
  if (metadata["sha256"] != checksum(metadata["state"], file.tensors()))
    throw InputError("{}: its checksum is wrong", path.string());
  try {
    return {state_from_json(Json::parse(metadata["state"]), static_cast<int>(version)), file};
  } catch (const Json::exception&) {
    throw InputError("{}: its state does not fit its format's version", path.string());
  }
}

std::optional<Checkpoint> latest_checkpoint(const fs::path& folder) {
  for (const auto& [step, path] : list_checkpoints(folder)) {
    try {
      return open_checkpoint(path);
    } catch (const InputError& error) {
      // Only the first sentence is shown, since the reader goes on to advise downloading the file again.
      const std::string_view reason = error.what();
      log::warning("a damaged checkpoint is skipped, and renamed to end in .damaged: {}.",
                   reason.substr(0, reason.find(". ", path.string().size())));
      rename_durably(path, path.string() + ".damaged");
    }
  }
  return std::nullopt;
}

void save_checkpoint(const fs::path& folder, const TrainingState& state, const NamedTensors& tensors) {
  const std::string text = state_to_json(state).dump();
  const Metadata metadata = {{"format_version", std::to_string(TrainingState::kVersion)},
                             {"state", text},
                             {"sha256", checksum(text, tensors)}};
  make_directories(folder);
  write_safetensors(folder / fmt::format("{}{:08}.safetensors", kPrefix, state.step), tensors, metadata);

  const int64_t best = state.best < 0 ? -1 : state.evaluations[state.best].step;
  size_t newer = 0;
  for (const auto& [step, path] : list_checkpoints(folder))
    if (newer++ >= kKept && step != best) fs::remove(path);
}

}  // namespace finetune
