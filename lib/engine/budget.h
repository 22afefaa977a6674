#pragma once

#include "model/model.h"
#include "vision/features.h"

namespace finetune {

// Runs the largest micro-batch on the meta device. The real run uses the same code, so the sizes are exact.
class DryRun {
 public:
  DryRun(const ModelSetup& setup, const AdapterLayout& adapter) : model_(setup, adapter, at::kMeta, {}, nullptr) {}

  const AdapterLayout& adapter() const { return model_.adapter_; }
  // `setup` may differ from the constructor's in its sizes of micro-batch and chunk, and in gradient checkpointing.
  Footprint measure(const ModelSetup& setup, bool training);
  std::span<const int64_t> layer_sizes() const { return model_.base_.layer_sizes(); }
  int64_t bytes_to_keep_a_layer() const { return model_.dequantiser_.bytes_to_keep_a_layer(); }

 private:
  bool repeats_an_earlier_layer(int64_t layer) const;

  Model model_;
};

// The size of a KV cache. Its sequences share one pool, which may be too small for all of them at full length.
struct CacheSize {
  int64_t sequences = 0;  // the most that run at once
  int64_t capacity = 0;   // the most tokens in one sequence
  int64_t tokens = 0;     // in the pool
};

int64_t cache_bytes(const ModelSetup& setup, const CacheSize& cache);
// Shrinks the cache to that many bytes. If one sequence does not fit, the result has fewer tokens than its capacity.
CacheSize fit_cache(const ModelSetup& setup, CacheSize cache, int64_t bytes);
// The memory that a generator takes besides its KV cache.
int64_t generator_bytes(const ModelSetup& setup, const CacheSize& cache);

// What takes memory after a model that does not train. Layers stream, if they must, to leave room for it.
struct LaterUse {
  CacheSize cache;           // that a generator would like. One full sequence is the least
  int64_t models = 0;        // on the same base
  int64_t cache_shares = 1;  // into which the models divide the memory that is left
};

// The rows that a plan must serve.
struct Workload {
  int64_t longest_row = 0;     // in any split
  int64_t rows = 0;            // in one step, for one data-parallel rank; a pair counts as two
  double mean_row = 0;         // the tokens that a training row adds to a micro-batch, beyond its prefix
  int64_t shared_prefix = 0;   // of all the training rows
  int64_t longest_prefix = 0;  // that any two rows of a split share
  // By a micro-batch's size: the shared tokens that a rank computes in a step, beyond its rows' means. May be empty.
  std::function<double(int64_t)> repeated_tokens;
  bool removes = false;        // the adapter's initialisation takes a part out of the base, which the host keeps
  bool has_reference = false;  // the adapter as the run began stays on the device
  CacheSize cache;             // if training generates: the most that it could use. The plan may shrink the pool
  int64_t other_models = 0;    // bytes
  PictureLoad pictures;
  LaterUse later;
};

// All that one rank takes of its device, in bytes.
struct Budget {
  Footprint model;
  int in_flight = 1;         // micro-batches, of which a pipeline stage has several
  int64_t optimizer = 0;     // Adam's moments and the last good adapter; on a CPU also the best adapter
  int64_t workspace = 0;     // that cuBLAS keeps
  int64_t library = 0;       // a bound on what attention and the reference implementations allocate for themselves
  int64_t loading = 0;       // given back before activations are taken
  int64_t checking = 0;      // by the self-check of attention, before anything else is taken
  int64_t tower = 0;         // the vision tower and its work
  bool tower_stays = false;  // else the tower is gone before anything else is taken
  int64_t slack = 0;         // the allocator's rounding
  int64_t others = 0;        // reward models, and the generator
  int64_t later = 0;         // the least for the workload's LaterUse; not a part of the peak

  // Host memory, if the device is a GPU.
  int64_t offloaded = 0;  // activations
  int64_t staging = 0;    // for weights and inputs on their way to the device
  int64_t adapter = 0;    // one copy of an adapter in training

  int64_t activations = 0;
  int64_t peak() const {
    const int64_t running =
        model.base + model.fixed + optimizer + others + std::max(loading, model.dequantised + activations + library);
    return workspace + slack + std::max(checking, tower_stays ? tower + running : std::max(tower, running));
  }
  int64_t pinned() const { return model.streamed + offloaded + staging; }
  // Every rank copies the best adapter, and the one that it hashes. Rank 0 also copies the moments, for a checkpoint.
  int64_t on_host(int rank) const { return pinned() + ((rank == 0 ? 4 : 2) * adapter); }
};

inline double gibibytes(int64_t bytes) { return static_cast<double>(bytes) / (1 << 30); }

constexpr int64_t kRowsSampledAtOnce = 32;

Budget measure_budget(DryRun& dry_run, const ModelSetup& setup, const Workload& workload, int in_flight);

}  // namespace finetune
