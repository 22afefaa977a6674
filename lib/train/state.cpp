#include "train/state.h"

// These names are a stored format: changing one needs a new checkpoint version.
namespace finetune {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(UpdateSize, rows, batches, replicas)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Evaluation, update, losses)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Identity, settings, model, data, commit, date)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TrainingState, identity, size, update, loss_scale, updates_at_scale, loss_sum,
                                   labels, evaluations, best, rows, tokens, computed_tokens, seconds, metrics_bytes)

std::string serialize(const TrainingState& state) { return Json(state).dump(); }

TrainingState parse_state(const std::string& text) { return Json::parse(text).get<TrainingState>(); }

}  // namespace finetune
