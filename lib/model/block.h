#pragma once

#include "model/expert_balance.h"
#include "model/linear.h"
#include "model/micro_batch.h"

// The letters of the shapes here and in each block:
//
//   T  tokens in the micro-batch: its rows, end to end, with no padding, and each shared prefix once
//   N  tokens that go on after mixing: T, but in the last layer one for each label, the token that predicts it
//   C  the hidden size      R  the LoRA ranks of one projection's modules, summed and padded
//
// A block allocates nothing. A value lies either in the arena of kept activations, which outlives the forward pass, or
// in the scratch arena, a stack that each Scope pops. kept_or_new picks the place, so the same code serves every mode
// of gradient checkpointing.
namespace finetune {

// What all the layers of one rank share.
struct RankContext {
  const ModelSetup& setup;
  const BaseWeights& base;
  Dequantiser& dequantiser;
  ops::Arena& scratch;
  int64_t spare;          // columns after each row of a matmul's input: see Linear
  bool embedding_trains;  // false: the first layer needs no input gradient

  // [rows, columns], with the spare columns beyond.
  Tensor take_operand(ops::Arena& arena, int64_t rows, int64_t columns) const;
  // Adds scratch space for an FP8 copy, if the matmuls take one.
  ops::Operand with_fp8(const Tensor& values) const;
};

// One layer on one micro-batch.
struct LayerContext : RankContext {
  int64_t index;
  const LayerLora& gradients;
  MicroBatchInput& input;
  uint64_t seed;                 // of the layer's dropout masks
  double dropout;                // the probability; 0 outside training
  const ExpertBalance* balance;  // null outside training

  bool is_last() const { return index + 1 == setup.architecture.depth(); }
  // Whether the per-token work skips the tokens that predict no label. The routers' auxiliary loss needs every token.
  bool runs_on_labels() const { return is_last() && !setup.balances_experts(); }
  int64_t output_tokens() const { return runs_on_labels() ? input.labels.size(0) : input.tokens(); }
  // Writes those rows of the N tokens' gradient to the T tokens' own, which start as zeros.
  void scatter_from_labels(const Tensor& by_label, ops::RowRange rows, const Tensor& by_token) const;
};

// A chunk of the residual stream between two blocks. Its value is values + branch: the next block's norm does that
// addition in the same kernel.
struct Residual {
  Tensor values;
  ops::Unfinished branch;
};

// One residual branch of one layer, on one micro-batch, with the activations that its backward pass needs. The backward
// pass is written by hand, and gives no gradient to the frozen base. Layer makes these calls:
//
//   forward    mix, on the first block. Then for each chunk: open_chunk on every block; forward on every block.
//   backward   begin_backward, on the first block. Then for each chunk: open_chunk on every block; forward as a replay,
//              under full checkpointing; backward on every block, last to first. Then mix_backward, on the first block.
class Block {
 public:
  enum class Run { First, Replay };

  // The layer's block number `position`. Takes from `kept` what the layer's checkpointing mode keeps.
  Block(const LayerContext& layer, size_t position, ops::Arena& kept);
  virtual ~Block() = default;

  // The part in which tokens see each other, on all T tokens. In generation it also updates the block's cached state.
  virtual void mix(const Tensor& /*hidden*/) {}
  // Takes the scratch space that lasts through one chunk of the N tokens.
  virtual void open_chunk(ops::RowRange rows);
  // The per-token part. The last block writes the layer's result to `output`, except in a replay.
  virtual Residual forward(const Residual& before, Run run, const Tensor& output) = 0;

  // Takes the scratch space that lasts through the layer's backward pass.
  virtual void begin_backward() {}
  // Adds the branch's share to the chunk's `gradient`, and computes `next` from the sum.
  virtual void backward(const ops::Operand& gradient, const ops::LoraProduct& next) = 0;
  virtual void mix_backward(const ops::Operand& /*gradient*/) {}
  // The `next` that the following block's backward pass is to compute for this block.
  ops::LoraProduct lora_gradient_from_next_block(const ops::Operand& gradient) const;

 protected:
  // Each mode of checkpointing keeps what the next leaner mode does, and more.
  bool keeps_matmul_outputs() const { return !layer_.setup.replays(layer_.index); }
  // Takes a projection's input from `kept`, if the mode keeps those and the adapter's gradient needs this one.
  Tensor keep_input_of(const Projection& projection, ops::Arena& kept) const;
  Tensor kept_or_new(const Tensor& kept, ops::RowRange rows, int64_t columns) const;
  Tensor kept_or_new_operand(const Tensor& kept, ops::RowRange rows, int64_t columns) const;

  // The open chunk's rows of a tensor that has all T tokens.
  Tensor chunk_of(const Tensor& by_token) const;

  // A projection on some rows, and its x A'.
  Linear linear(const Projection& projection, ops::RowRange rows) const;
  Tensor kept_lora_down(const Projection& projection, ops::RowRange rows) const;
  // x A', for the op that writes x to compute. A replay reuses the kept product, and so gets nothing.
  ops::LoraProduct lora_down(const Projection& projection, ops::RowRange rows, Run run) const;

  // Recomputes the first projection's input, if the adapter's gradient needs it and no replay has brought it back.
  void restore_normed(const Tensor& input, const Tensor& normed) const;
  // Whether the branch is added as the last projection gives it, with no norm and no scale.
  bool has_plain_output() const { return !has_output_norm() && spec_.output_scale == 1; }
  // Whether the backward pass has no use for this run's last projection.
  bool stops_early(Run run) const { return run == Run::Replay && ends_layer_ && !has_output_norm(); }
  // Runs the last projection on x, then the output's norm and scale, and adds the branch to `residual`.
  Residual add_branch(const ops::Operand& x, const Tensor& residual, Run run, const Tensor& output) const;
  // The steps of add_branch that follow the projection. Its result is in raw_branch(output).
  Tensor raw_branch(const Tensor& output) const;
  Residual finish_branch(const Tensor& raw, const Tensor& residual, Run run, const Tensor& output) const;
  // Writes the gradient of that result.
  void raw_branch_gradient(const Tensor& gradient, const ops::Operand& result) const;
  // The gradient of the last projection's result, with its LoRA product computed.
  ops::Operand branch_gradient(const ops::Operand& gradient) const;

  LayerContext layer_;
  const BlockSpec& spec_;
  const std::vector<ops::Norm>& norms_;
  const std::vector<Tensor>& vectors_;
  int64_t hidden_;
  ops::RowRange rows_{};  // of the open chunk
  Tensor kept_input_;     // [T or N, C]: the residual stream before this block. A mixing block always keeps it
  Tensor kept_normed_;    // the same after the input norm

 private:
  bool has_output_norm() const { return norms_[kOutputNorm].weight.defined(); }
  int64_t rows_of(const Projection& projection) const;

  bool ends_layer_;
  std::vector<Tensor> kept_lora_down_;  // [T or N, R]: dropout(x) A' of each adapted projection but the experts'
  Tensor kept_branch_;                  // [N, C], before the output norm
  Tensor branch_;                       // the same, for the open chunk
};

// Each kind of block has a file of its own, which defines its overload.
std::unique_ptr<Block> make_block(const AttentionSpec& spec, const LayerContext& layer, size_t position,
                                  ops::Arena& kept);
std::unique_ptr<Block> make_block(const ConvolutionSpec& spec, const LayerContext& layer, size_t position,
                                  ops::Arena& kept);
std::unique_ptr<Block> make_block(const DeltaRuleSpec& spec, const LayerContext& layer, size_t position,
                                  ops::Arena& kept);
std::unique_ptr<Block> make_block(const LayerInputSpec& spec, const LayerContext& layer, size_t position,
                                  ops::Arena& kept);
std::unique_ptr<Block> make_block(const MlpSpec& spec, const LayerContext& layer, size_t position, ops::Arena& kept);
std::unique_ptr<Block> make_block(const ExpertsSpec& spec, const LayerContext& layer, size_t position,
                                  ops::Arena& kept);

// A decoder layer on one micro-batch: a list of blocks, run in two phases. In the mixing phase the first block lets
// tokens see each other. The per-token phase then runs in chunks, so that its wide temporaries have a chunk's size.
class Layer {
 public:
  Layer(const LayerContext& layer, ops::Arena& kept);

  // Both work in place on [T, C]. The last layer's output, and that output's gradient, fill only the first N rows.
  void forward(const Tensor& hidden) const;
  void backward(const ops::Operand& gradient) const;

 private:
  // In a family that scales each layer's output; and so also that output's gradient.
  void scale_output(const Tensor& values) const;
  void run_chunk(Block::Run run, const Tensor& output) const;
  // Moves [T, C] values from the tokens that predict labels to the first rows; and their gradient back.
  void move_to_labels(const Tensor& hidden) const;
  void move_from_labels(const Tensor& gradient) const;

  LayerContext layer_;
  std::vector<std::unique_ptr<Block>> blocks_;
};

}  // namespace finetune
