#pragma once

#include "engine/plan.h"

namespace finetune {

// Chooses how many of one stage's frozen layers stream from host memory, within what the request allows.
class Streamer {
 public:
  // `layer_sizes` is from the stage's dry run.
  Streamer(const PlanRequest& request, size_t stage, std::span<const int64_t> layer_sizes);

  bool has_choice() const { return fewest_ < most_; }
  // Streams the fewest layers with which the stage fits, up to that share of the stage's layers. If no number is
  // enough, the one that leaves the stage smallest.
  Stage as_needed(Stage stage, double share) const;
  // A generated token costs one copy of the streamed layers, for however many sequences. So a stage that streams and
  // mostly generates streams further layers, to make room for more sequences.
  void make_room_for_cache(Plan& plan) const;

 private:
  void stream(Stage& stage, int64_t count) const;

  const PlanRequest& request_;
  size_t stage_;
  std::span<const int64_t> layer_sizes_;
  int64_t fewest_ = 0;
  int64_t most_ = 0;
};

}  // namespace finetune
