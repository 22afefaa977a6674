#pragma once

#include <map>

#include "data/encode/prompts.h"
#include "engine/placement.h"
#include "engine/plan.h"
#include "generate/kv_cache.h"
#include "generate/sampling.h"
#include "ops/graph.h"

namespace finetune {

// A model that is on the device already, with what it was planned and placed by. All outlive the borrower.
struct BorrowedModel {
  Model& model;
  const Plan& plan;
  const Placement& place;
  bool deterministic;
};

struct TokenChance {
  int32_t token;  // -1 if the model's output is not finite
  float log_probability;
};

struct Choice {
  TokenChance chosen;
  std::vector<TokenChance> alternatives;  // the likeliest first. These and the log-probability only if asked for
};

// Gives rows their next token. The stages of a pipeline make the same calls.
//
// On a GPU, decoding a token is hundreds of launches that each take less time than the host needs to make them. So the
// whole step, from reading its inputs to writing the tokens, is one CUDA graph for each size of batch, and the host
// waits once.
class Stepper {
 public:
  struct Row {
    int64_t slot;
    std::span<const int32_t> ids;
    int64_t cached;  // how many of those are in the cache: either none in all the rows, or some in each
    Sampling sampling;
    uint64_t seed;  // of this token
  };

  Stepper(const BorrowedModel& borrowed, KvCache& cache);

  // One pass, over the tokens that are not yet cached.
  std::vector<Choice> step(std::span<const Row> rows);

 private:
  // Values at addresses that stay, on the host and on the device.
  struct Mirrored {
    Mirrored(at::Device device, at::IntArrayRef shape, at::ScalarType dtype);
    Tensor upload(int64_t rows) const;
    void download(int64_t rows) const;

    Tensor host;
    Tensor on_device;
  };

  struct Recorded {
    Tensor buffer;  // the pass's
    ops::Graphs::Replay replay;
  };

  Pass stage(std::span<const Row> rows, const SamplingSteps& steps);
  void compute(ActivePass& active, bool decoding, const SamplingSteps& steps);
  void run_stage(const Tensor& buffer, const std::function<void()>& work) const;
  void decode_by_graph(std::span<const Row> rows, const SamplingSteps& steps);
  std::vector<Choice> read_choices(std::span<const Row> rows) const;

  BorrowedModel borrowed_;
  KvCache& cache_;
  Mirrored places_;  // in the cache, by token
  Mirrored entries_;
  Mirrored numbers_;  // this and the next as in SamplingInput
  Mirrored seen_;
  Mirrored ids_;  // and these as in SamplingOutput
  Mirrored log_probabilities_;
  Tensor pass_image_;  // on the host: a decoding pass's input, byte for byte. Undefined where no graphs are used
  ops::Graphs graphs_;
  std::map<std::pair<size_t, SamplingSteps>, Recorded> recorded_;  // by rows too
};

}  // namespace finetune
