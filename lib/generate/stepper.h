#pragma once

#include <map>

#include "data/encode/prompts.h"
#include "engine/placement.h"
#include "engine/plan.h"
#include "generate/sampling.h"
#include "grammar/grammar.h"
#include "ops/device.h"

namespace finetune {

// A model that is already on the device, with its plan and placement. All three outlive the borrower.
struct BorrowedModel {
  Model& model;
  const Plan& plan;
  const Placement& place;
  bool deterministic;
};

struct TokenChance {
  static constexpr int32_t kStuck = -2;

  int32_t token;  // -1 if the model's output is not finite; kStuck if the row's Matcher is stuck
  float log_probability;
};

struct Choice {
  TokenChance chosen;
  std::vector<TokenChance> alternatives;  // the likeliest first; only if Sampling asks for log_probabilities
};

// The keys, values and recurrent states of several sequences. Each running sequence has a slot. All the slots draw on
// one pool of cache positions, each of which holds one token, and a table on the device maps a sequence's tokens to
// cache positions. So sequences with a common prefix share its cache positions, which are freed when the last of those
// sequences ends.
class KvCache {
 public:
  // `bytes` is the pool's memory.
  KvCache(const ModelSetup& setup, const CacheSize& size, const Tensor& bytes);

  const CacheSize& size() const { return size_; }
  std::span<const LayerCache> layers() const { return layers_; }  // `layers` and `table` are as in CacheUse
  const Tensor& table() const { return table_; }
  int64_t table_entry(int64_t slot, int64_t token) const { return (slot * size_.capacity) + token; }

  // How many cache positions no sequence holds or may yet need.
  int64_t unreserved() const { return std::ssize(free_) - reserved_; }
  // Starts a sequence of up to `length` tokens. The first `shared` tokens are those of the slot `donor`.
  void open(int64_t slot, int64_t length, int64_t donor, int64_t shared);
  void close(int64_t slot);
  // The cache position of a sequence's token. The next token gets a new one, which the caller writes into the table.
  int64_t position_of(int64_t slot, int64_t token);

 private:
  struct Slot {
    std::vector<int64_t> positions;  // by token
    int64_t length = 0;
  };

  CacheSize size_;
  std::vector<LayerCache> layers_;
  Tensor table_;
  std::vector<Slot> slots_;
  std::vector<int32_t> users_;  // how many sequences share each cache position
  std::vector<int64_t> free_;   // a stack, so that memory that is never needed is never touched
  int64_t reserved_ = 0;
};

// Computes each row's next token. All the stages of a pipeline make the same calls.
//
// On a GPU, decoding a token takes hundreds of kernels, each shorter than the time that the host needs to launch it. So
// the whole decoding step, from reading the inputs to writing the tokens, is one CUDA graph for each batch size, and
// the host waits once. A step with grammars is two graphs: the host works out the masks while the layers run.
class Stepper {
 public:
  struct Row {
    int64_t slot;
    std::span<const int32_t> ids;
    int64_t cached;  // how many of `ids` are in the KV cache: 0 in all of a call's rows, or in none
    Sampling sampling;
    uint64_t seed;     // of this token's draw
    Matcher* matcher;  // null without a grammar, and on every stage but the last
  };

  Stepper(const BorrowedModel& borrowed, KvCache& cache);

  // Runs one micro-batch, of the tokens that are not yet cached.
  std::vector<Choice> step(std::span<const Row> rows);

 private:
  // A host buffer and its copy on the device, at fixed addresses, as a CUDA graph needs. A CPU has only one buffer.
  struct Mirrored {
    Mirrored(at::Device device, at::IntArrayRef shape, at::ScalarType dtype);
    Tensor upload(int64_t rows) const;
    void download(int64_t rows) const;

    Tensor host;
    Tensor on_device;
  };

  struct Recorded {
    Tensor buffer;  // ActiveMicroBatch::buffer
    ops::Graphs::Replay replay;
    ops::Graphs::Replay after_masks;  // the head and the choice of tokens, in a step with grammars
  };

  MicroBatch pack(std::span<const Row> rows, const SamplingSteps& steps);
  void run_layers(ActiveMicroBatch& active, bool decoding);
  void write_masks(std::span<const Row> rows, int64_t padded_rows) const;
  void run_head(const ActiveMicroBatch& active, const SamplingSteps& steps);
  void compute(ActiveMicroBatch& active, std::span<const Row> rows, const SamplingSteps& steps);
  void run_stage(const Tensor& buffer, const std::function<void()>& work) const;
  void decode_by_graph(std::span<const Row> rows, const SamplingSteps& steps);
  std::vector<Choice> read_choices(std::span<const Row> rows) const;

  BorrowedModel borrowed_;
  const ModelSetup& setup_;
  at::Device device_;
  KvCache& cache_;
  Mirrored cache_positions_;  // by token, like table_entries_
  Mirrored table_entries_;
  Mirrored numbers_;  // these five are as in SamplingBuffers
  Mirrored seen_;
  Mirrored masks_;
  Mirrored ids_;
  Mirrored log_probabilities_;
  Tensor input_image_;  // the bytes of a decoding step's MicroBatchInput, on the host. Undefined without graphs
  ops::Graphs graphs_;
  std::map<std::pair<size_t, SamplingSteps>, Recorded> recorded_;  // by the number of rows, and their steps
};

}  // namespace finetune
