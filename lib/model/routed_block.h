#pragma once

#include "model/block.h"

namespace finetune {

// What the blocks of experts share. Each token takes k of E experts, each a gated MLP with an inner size of I. block.h
// has the other letters, and kernels/routing.h defines the N k slots.
//
//   logits            = linear(the router's input)           [N, E]
//   choices, weights  = the top k of softmax(logits)         [N, k]
//   gate, up          = expert(x)                            [N k, 2 I], in one grouped matmul
//   activated         = weights * silu(gate) * up            [N k, I]
//   result            = the sum over k of expert(activated)  [N, C]
//
// The routing weight scales the input of the last matmul, rather than its result. The weight's gradient then needs only
// `activated`, so the wide [N k, C] result is neither kept nor recomputed.
class RoutedBlock : public Block {
 public:
  void open_chunk(ops::RowRange rows) override;

 protected:
  enum Part : size_t { kRouter, kGateUp, kDown, kOthers };

  RoutedBlock(const ExpertsSpec& experts, const LayerContext& layer, size_t position, ops::Arena& kept);

  const Projection& projection(size_t part) const { return spec_.projections[part]; }
  // An ordinary projection, with the LoRA product that no other op has computed.
  void project(size_t part, const ops::Operand& x, Run run, const Tensor& y, const Tensor& residual = {}) const;
  // Its backward pass. `restore_x` runs once dx is known, and before x is needed.
  void project_backward(size_t part, const Tensor& x, const ops::Operand& dy, const Tensor& dx,
                        const std::function<void()>& restore_x = {}) const;

  // The forward pass, in order. A replay keeps the routing. `route` needs the router's LoRA product computed.
  void route(const Tensor& x) const;
  void expand(const Tensor& x, Run run) const;
  // out = residual + scale * result, where `residual` is optional.
  void contract(Run run, double scale, const Tensor& residual, const Tensor& out) const;

  // The router's input and the experts', or their gradients. The two may be one tensor.
  struct Inputs {
    Tensor of_router;
    Tensor of_experts;
  };
  // `d_result` may be the router's gradient.
  void routed_backward(const Tensor& d_result, const Inputs& inputs, const Inputs& gradients) const;

  const ExpertsSpec& experts_;
  // The open chunk's values, which are kept or lie in scratch.
  Tensor input_;
  Tensor normed_;

 private:
  struct GroupedLinear;

  GroupedLinear grouped(Part part) const;
  Tensor repeats() const;
  Tensor times_expert_scales(const Tensor& by_slot) const;

  ops::Routing kept_routing_;
  ops::ExpertSlots kept_sorted_;  // each chunk is sorted by itself, and has a row of offsets
  std::array<Tensor, 3> kept_u_;  // by Part
  Tensor kept_gate_up_;
  ops::RowRange slots_{};
  ops::Routing routing_;
  ops::ExpertSlots sorted_;
  Tensor gate_up_;
};

std::unique_ptr<Block> make_experts_beside_mlp(const ExpertsSpec& spec, const LayerContext& layer, size_t position,
                                               ops::Arena& kept);

}  // namespace finetune
