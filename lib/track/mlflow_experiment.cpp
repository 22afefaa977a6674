#include "track/mlflow_experiment.h"

#include "base/strings.h"

namespace finetune {
namespace {

// A user who may not create experiments may still use one.
std::string experiment_called(MlflowClient& client, const std::string& name) {
  try {
    return client.post("experiments/create", {{"name", name}}).at("experiment_id");
  } catch (const TrackerFault& fault) {
    if (fault.code.empty() || fault.kind == TrackerFault::Kind::Passing) throw;
    return client.get("experiments/get-by-name", "experiment_name", name).at("experiment").at("experiment_id");
  }
}

}  // namespace

std::string choose_experiment(MlflowClient& client, const std::optional<std::string>& named,
                              const std::string& fallback) {
  if (named) return experiment_called(client, *named);
  const auto name = environment("MLFLOW_EXPERIMENT_NAME");
  const auto id = environment("MLFLOW_EXPERIMENT_ID");
  if (!id) return experiment_called(client, name.value_or(fallback));
  Json experiment;
  try {
    experiment = client.get("experiments/get", "experiment_id", *id).at("experiment");
  } catch (const TrackerFault& fault) {
    if (fault.kind != TrackerFault::Kind::Refusal) throw;
    throw TrackerFault(fmt::format("for experiment {} of MLFLOW_EXPERIMENT_ID, {}", *id, fault.what()));
  }
  if (name && experiment.at("name") != *name)
    throw TrackerFault("MLFLOW_EXPERIMENT_ID and MLFLOW_EXPERIMENT_NAME are different experiments; unset one");
  return *id;
}

void require_active_experiment(MlflowClient& client, const std::string& id) {
  const Json experiment = client.get("experiments/get", "experiment_id", id).at("experiment");
  if (experiment.value("lifecycle_stage", "") != "deleted") return;
  throw TrackerFault(fmt::format(
      "its experiment {} is deleted; restore that with `mlflow experiments restore --experiment-id {}`, or pass "
      "another --experiment_name beside --run_directory",
      dump_json(experiment.at("name")), id));
}

}  // namespace finetune
