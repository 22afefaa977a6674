#include "engine/streamer.h"

#include <cmath>

namespace finetune {

Streamer::Streamer(const PlanRequest& request, size_t stage, std::span<const int64_t> layer_sizes)
    : request_(request), stage_(stage), layer_sizes_(layer_sizes) {
  const std::optional<bool> offloads = request.config.trainer.offload_base;
  if (request.setup.target != at::kCUDA || offloads == false) return;
  most_ = std::ssize(layer_sizes);
  if (!request.streamed.empty()) most_ = std::min(most_, request.streamed[stage]);
  if (!request.streamed.empty() || offloads == true) fewest_ = most_;
}

Stage Streamer::as_needed(Stage stage, double share) const {
  const int64_t most = std::max(fewest_, static_cast<int64_t>(std::ceil(share * static_cast<double>(most_))));
  std::pair smallest{INT64_MAX, fewest_};  // a peak, and its number of layers
  for (int64_t count = fewest_; count <= most; ++count) {
    stream(stage, count);
    if (stage.fits()) return stage;
    smallest = std::min(smallest, {stage.budget.peak(), count});
  }
  stream(stage, smallest.second);
  return stage;
}

// The room is at most a quarter of the limit. Later models get all of that, as their adapters' sizes are not known.
void Streamer::make_room_for_cache(Plan& plan) const {
  Stage& stage = plan.stages[stage_];
  const Workload& work = request_.workload;
  const bool trains = stage.setup.trains;
  if (stage.setup.streamed_layers == 0 || (trains && !request_.config.trainer.samples_answers())) return;
  const int64_t cache = cache_bytes(stage.setup, trains ? work.cache : work.later.cache);
  const int64_t wanted = std::min(work.later.models > 0 ? INT64_MAX : cache, stage.limit / 4);
  int64_t fitting = stage.setup.streamed_layers;
  for (int64_t count = fitting + 1; count <= most_; ++count) {
    if ((trains ? stage.room_for_cache() : stage.idle_bytes()) >= wanted) break;
    stream(stage, count);
    if (plan.host_shortage(request_.hosts).bytes > 0) break;
    if (stage.fits()) fitting = count;
  }
  stream(stage, fitting);
}

// Moves that many layers to host memory, in place of any others.
void Streamer::stream(Stage& stage, int64_t count) const {
  const LayerFetcher::Sizes before = LayerFetcher::measure(stage.setup, layer_sizes_);
  stage.setup.streamed_layers = count;
  const LayerFetcher::Sizes after = LayerFetcher::measure(stage.setup, layer_sizes_);
  Footprint& model = stage.budget.model;
  model.base -= after.streamed - before.streamed;
  model.fixed += after.buffers - before.buffers;
  model.streamed = after.streamed;
}

}  // namespace finetune
