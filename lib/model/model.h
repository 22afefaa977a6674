#pragma once

#include <functional>
#include <memory>

#include "model/block.h"
#include "model/loss.h"
#include "simd/kernels.h"

namespace finetune {

// The sizes of a model's arenas, in bytes.
struct Footprint {
  int64_t base = 0;    // the frozen weights on the device
  int64_t fixed = 0;   // buffers for fetched and for dequantised weights, and the adapter with its gradient
  int64_t kept = 0;    // one micro-batch's activations
  int64_t parked = 0;  // the part of those activations that lies in host memory
  int64_t scratch = 0;
  // Where training generates: a forward pass's activations, and the KV cache, which lies behind them.
  int64_t forward_only = 0;
  int64_t cache = 0;
  int64_t dequantised = 0;  // the layers that stay dequantised
  int64_t streamed = 0;     // the frozen weights in host memory

  int64_t activations(int slots) const { return std::max(slots * kept, forward_only + cache); }
};

// A loaded base, which another model with the same weights and setup can use.
struct BaseBytes {
  Tensor device;
  Tensor host;  // the streamed layers
  int64_t streamed_layers = 0;

  bool defined() const { return device.defined(); }
};

// In training a forward pass keeps its activations, applies dropout and NEFTune's noise, and may use FP8.
struct ForwardMode {
  bool training;
  uint64_t seed;            // of the masks and the noise: the same for all the micro-batches of a step
  bool fp8 = training;      // if the run uses FP8
  bool of_step = training;  // the pass has the step's masks and noise, and counts its choices of experts

  static ForwardMode evaluation() { return {false, 0}; }
  // For values that will be compared with training's, and so must be rounded alike.
  static ForwardMode like_training() { return {false, 0, true}; }
  static ForwardMode training_with(uint64_t seed) { return {true, seed}; }
  // The same forward pass, with no backward pass to follow.
  ForwardMode forward_only() const { return {false, seed, fp8, of_step}; }
};

// How a model decodes. The self-check may restrict either choice.
struct Decoding {
  int64_t most_rows_from_codes;  // for more tokens, a 4-bit weight is dequantised first
  bool by_graph = true;
};

// One micro-batch, from begin() to the end of its backward pass. It must not move once forward() has been called.
struct ActiveMicroBatch {
  MicroBatchInput input;
  ForwardMode mode;
  ops::Arena& kept;
  // `hidden` is the residual stream, and then its gradient. `buffer` adds the spare columns and the input's shared
  // values; pipeline stages exchange it.
  Tensor buffer;
  Tensor hidden;
  std::vector<Layer> layers;  // with their activations, in training
  std::optional<Offload> offload;
};

// One rank's part of the model: its stack of layers, and all the memory that they compute in.
class Model {
 public:
  // The gradient is followed by this many spare values, and by the ExpertBalance's sums. All share its all-reduce.
  static constexpr int64_t kTallies = 16;

  // `group` gathers shards, and may be null without them. `loaded` is the base_bytes() of an earlier model with the
  // same weights, and takes the place of load().
  Model(ModelSetup setup, const AdapterLayout& adapter, at::Device device, const Footprint& footprint, Group* group,
        const BaseBytes& loaded = {});

  // `removed` is as for WeightReader.
  void load(const WeightFiles& files, const Tensor& removed = {});
  // Called after load(), on all ranks together: takes the memory for `slots` micro-batches in flight.
  void prepare(int slots);

  const ModelSetup& setup() const { return setup_; }
  const Tensor& parameters() const { return parameters_; }
  const Tensor& gradients() const { return gradients_; }
  Tensor tallies() const { return gradients_.slice(0, setup_.trains ? adapter_.size() : 0); }  // all that follows it
  ExpertBalance& balance() { return balance_; }
  const BaseWeights& base() const { return base_; }
  BaseBytes base_bytes() const { return {frozen_.bytes(), streamed_.bytes(), setup_.streamed_layers}; }
  // The activations' memory, which is free between training's micro-batches.
  Tensor cache_bytes() const { return activations_.narrow(0, footprint_.forward_only, footprint_.cache); }
  ops::Arena& scratch() { return scratch_; }
  Decoding& decoding() { return decoding_; }
  VocabularyHead head(const ops::Dropout& dropout = {});

  // After the parameters change: copies trained embeddings into the base.
  void refresh_embeddings() const { embeddings_.refresh(); }

  // Exchanges the parameters with another adapter's, on the same device.
  void swap_parameters(const Tensor& other);

  // While `condition` holds, layers are skipped and results are worthless, but the ranks stay in step.
  void skip_work_while(const std::function<bool()>& condition) {
    skips_layer_ = [condition](int64_t /*layer*/) { return condition(); };
  }

  // A micro-batch goes through these four in order; backward is for training alone.
  ActiveMicroBatch begin(const MicroBatch& micro_batch, int slot, ForwardMode mode);
  void forward(ActiveMicroBatch& active);
  void score(ActiveMicroBatch& active, const MicroBatch& micro_batch, const LossFunction& loss);  // on the last stage
  void backward(ActiveMicroBatch& active);

  // Gathers the shards as a forward or backward pass would, for a rank that has no rows.
  void idle(ops::Direction direction);

 private:
  friend class LayerTrial;
  friend class DryRun;

  struct Slot {
    ops::Arena kept;
    ops::Arena parked;
  };

  const LayerLora& lora_of(int64_t layer) const { return lora_[layer - setup_.layers.first]; }
  Layer layer(int64_t index, ActiveMicroBatch& active, ops::Arena& kept) const;
  double embedding_scale() const;
  void embed(const ActiveMicroBatch& active, ops::RowRange rows, const Tensor& out) const;
  void add_embedding_gradient(const ActiveMicroBatch& active);
  Dequantiser::Form form_for(const ActiveMicroBatch& active) const;
  bool skipped(int64_t index, ops::Direction direction);
  void skip(int64_t index, ops::Direction direction);

  ModelSetup setup_;
  Footprint footprint_;
  const AdapterLayout& adapter_;
  ops::Arena frozen_;
  ops::Arena streamed_;
  ops::Arena fixed_;
  ops::Arena scratch_;
  Decoding decoding_;
  Tensor activations_;  // of all the slots
  std::vector<Slot> slots_;
  BaseWeights base_;
  Tensor parameters_;
  Tensor gradients_;
  ExpertBalance balance_;
  AdaptedEmbeddings embeddings_;
  std::vector<LayerLora> lora_;
  std::vector<LayerLora> lora_gradients_;
  int64_t spare_;
  Dequantiser dequantiser_;
  RankContext context_;
  std::function<bool(int64_t)> skips_layer_;
  std::optional<simd::SerialLibTorch> serial_;  // on a CPU, from the end of loading
};

}  // namespace finetune
