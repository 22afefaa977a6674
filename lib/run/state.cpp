#include "run/state.h"

#include "config/former_defaults.h"

// These names are a stored format: changing one needs a new version, and a step in `migrate`.
namespace finetune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(UpdateSize, rows, batches, replicas)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Evaluation, update, losses, metrics)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DataIdentity, tokens, rows, recipe)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Identity, settings, former_defaults, model, data, commit, date)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TrainingState, identity, size, update, loss_scale, updates_at_scale, loss_sum,
                                   labels, evaluations, best, rows, tokens, computed_tokens, seconds, metrics_bytes,
                                   untrained_tokens, scored_tokens)

namespace {

// Each step brings the state from one version to the next.
Json migrate(Json state, int version) {
  if (version < 2) {
    Json& data = state["identity"]["data"];
    data = DataIdentity{data.get<std::string>()};
  }
  if (version < 3) {
    for (Json& evaluation : state["evaluations"]) evaluation["metrics"] = Json::object();
  }
  if (version < 4) {
    Json& identity = state["identity"];
    identity["former_defaults"] = former_defaults(identity["settings"]);
    identity["settings"].update(identity["former_defaults"]);
    state["untrained_tokens"] = Json::array();
    state["scored_tokens"] = identity["data"]["tokens"];
  }
  return state;
}

}  // namespace

std::string serialize(const TrainingState& state) { return Json(state).dump(); }

TrainingState parse_state(const std::string& text, int version) {
  return migrate(Json::parse(text), version).get<TrainingState>();
}

}  // namespace finetune
