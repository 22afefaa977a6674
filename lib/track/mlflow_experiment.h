#pragma once

#include "track/mlflow_client.h"

namespace finetune {

// The id of the experiment for a new run: the one that is `named`, else that of MLFLOW_EXPERIMENT_NAME or
// MLFLOW_EXPERIMENT_ID, else `fallback`. A name that the server lacks is created.
std::string choose_experiment(MlflowClient& client, const std::optional<std::string>& named,
                              const std::string& fallback);

// A TrackerFault if that experiment is deleted.
void require_active_experiment(MlflowClient& client, const std::string& id);

}  // namespace finetune
