#include "train/corrections.h"

#include <algorithm>

#include "base/log.h"
#include "config/dump.h"

namespace finetune {
namespace {

void warn(const TrainingState& state, std::string_view change) {
  log::warning("an earlier release made the first {} updates, and from here on {}.", state.update, change);
}

}  // namespace

// Version 1 kept only one of the line breaks that end a quoted text.
void correct_settings(TrainingState& state, const Config& config) {
  if (state.trained_under > 1) return;
  const OrderedJson now = result_settings(config);
  for (auto& [key, before] : state.identity.settings.get_ref<Json::object_t&>()) {
    if (!before.is_string() || !now.contains(key) || !now[key].is_string()) continue;
    const std::string text = now[key];
    if (!text.ends_with("\n\n") || before != text.substr(0, text.find_last_not_of('\n') + 2)) continue;
    before = text;
    state.identity.data = {};  // which follows from it
    warn(state, fmt::format("{} keeps all its final line breaks, which changes the tokens", key));
  }
}

void warn_of_corrections(const TrainingState& state, const Job& job, bool untied) {
  if (state.masks_by_row && job.adapter.layout.style().dropout > 0) {
    log::note("this run keeps the dropout masks that it began with, so it shares only a prefix that all rows have.");
  }
  if (state.trained_under > 1) return;
  const Config& config = job.config;
  const Schedule schedule = job.schedule(state.size);
  if (config.trainer.learning_rate_scheduler.decay == Decay::Polynomial && schedule.warmup_updates() > 0) {
    warn(state, "the `polynomial` schedule gives lower rates: it no longer exceeds the peak");
  }
  if (untied) warn(state, "the model's own lm_head is used in place of its embedding");
  const Architecture& model = job.setup.architecture;
  if (model.family == "mistral" && std::ranges::any_of(model.layers, [&](const LayerStyle& layer) {
        return layer.window != model.layers[0].window;
      })) {
    warn(state, "the model's layer_types are obeyed");
  }
  if (job.adapter.layout.first_trained() > 0) warn(state, "embeddings that modules_to_save does not name are frozen");
}

}  // namespace finetune
