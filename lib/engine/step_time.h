#pragma once

#include <cmath>
#include <map>

#include "engine/plan.h"

namespace finetune {

// From the fastest to the leanest.
constexpr std::array kRecomputeModes = {Recompute::None, Recompute::Partial, Recompute::Full, Recompute::Offload};

inline int64_t mode_index(Recompute mode) { return std::ranges::find(kRecomputeModes, mode) - kRecomputeModes.begin(); }

// The planner's estimate of a step's time, relative to that of the step's tokens in one piece and without recomputing.
class StepTime {
 public:
  explicit StepTime(const PlanRequest& request);

  // What any micro-batch costs, in tokens.
  double overhead_tokens() const { return overhead_tokens_; }
  int64_t micro_batches(int64_t tokens) const;

  double of(const Stage& stage) const { return of(stage, request_.rates.host_link); }
  // If the streamed layers took no time to copy.
  double without_streaming(const Stage& stage) const { return of(stage, INFINITY); }
  // For choosing among plans. Allows for a link to host memory of half the assumed rate, and for sampled answers.
  double cautious(const Stage& stage) const;
  // No stage of these sizes is faster, with its layers in that mode or a leaner one.
  double least(int64_t tokens, int64_t chunk, int64_t mode) const;

 private:
  double of(const Stage& stage, double host_link) const;
  double sampling(const Stage& stage) const;
  double cutting(int64_t tokens, int64_t chunk) const;
  double bubble(int64_t tokens) const;
  double transfer(int64_t tokens, double bytes, double rate) const;

  const PlanRequest& request_;
  double overhead_tokens_;
  double gathered_bytes_ = 0;                          // from other ranks, in one forward or backward pass
  mutable std::map<int64_t, double> repeated_tokens_;  // by the size of a micro-batch
};

}  // namespace finetune
