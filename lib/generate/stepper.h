#pragma once

#include <ATen/core/Tensor.h>

#include <map>

#include "config/config.h"
#include "data/encode/prompts.h"
#include "engine/placement.h"
#include "engine/plan.h"
#include "ops/graph.h"

namespace finetune {

// What the rows of logits are sampled with, on their device.
struct Draws {
  at::Tensor uniforms;  // float64 [rows, 1], above 0 and below 1
  at::Tensor seen;      // int64 [rows, any]: each row's tokens so far, with any repeats. Only for a repetition penalty
};

// For float32 `logits`, which are overwritten: int64 [rows], with -1 where they are not finite.
// It is as in Transformers: the repetition penalty, then temperature, top-k and top-p. The host does not wait.
at::Tensor choose_tokens(const at::Tensor& logits, const Draws& draws, const GenerationConfig& settings);

// A model that is on the device already, with what it was planned and placed by. All four outlive the borrower.
struct BorrowedModel {
  Model& model;
  const Plan& plan;
  const Placement& place;
  const Config& config;
};

// Gives rows their next token, and owns the KV cache, which has a slot for each row. All ranks make the same calls.
//
// On a GPU, decoding a token is hundreds of launches that each take less time than the host needs to make them. So the
// whole step, from reading its inputs to writing the tokens, is one CUDA graph for each size of batch, and the host
// waits once.
class Stepper {
 public:
  struct Row {
    int64_t slot;
    std::span<const int32_t> ids;
    double uniform;  // what it is sampled with
  };

  // `capacity` is a slot's, in tokens.
  Stepper(const BorrowedModel& borrowed, int64_t slots, int64_t capacity);

  // What it takes of the device, beyond the plan.
  static int64_t bytes_per_slot(const ModelSetup& setup, int64_t capacity);
  static int64_t sampling_bytes(const ModelSetup& setup, int64_t rows);

  // Computes all the rows' tokens.
  TokenIds prefill(std::span<const Row> rows);
  // Computes only each row's last: the others are in the cache.
  TokenIds decode(std::span<const Row> rows);

 private:
  // Values that the host writes, at addresses that stay.
  struct HostInput {
    HostInput(at::Device device, at::IntArrayRef shape, at::ScalarType dtype);
    Tensor upload(int64_t rows) const;

    Tensor host;
    Tensor on_device;
  };

  struct Recorded {
    Tensor buffer;  // the pass's
    ops::Graphs::Replay replay;
  };

  Pass stage(std::span<const Row> rows, bool decoding) const;
  void compute(ActivePass& active, bool decoding);
  TokenIds run_stage(const Tensor& buffer, size_t rows, const std::function<void()>& work) const;

  BorrowedModel borrowed_;
  int64_t slots_;
  int64_t capacity_;
  Tensor cache_;
  HostInput places_;  // in the cache, by token
  HostInput uniforms_;
  HostInput seen_;
  Tensor chosen_;      // on the host
  Tensor pass_image_;  // on the host: a decoding pass's input, byte for byte. Undefined where no graphs are used
  ops::Graphs graphs_;
  std::map<size_t, Recorded> recorded_;  // by rows
};

}  // namespace finetune
