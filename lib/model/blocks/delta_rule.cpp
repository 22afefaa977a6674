// Linear attention by the gated delta rule, with keys of total width K and H value heads of total width V.
// kernels/delta_rule.h has the rule, and mixing_block.h the steps around these.
//
//   qkv, z, b, a  = projected                        [T, 2 K + V], [T, V], [T, H], [T, H]
//   q, k, v       = silu(convolve(qkv))
//   q, k          = each head over its length        an RMS norm with a constant weight
//   recalled      = delta_rule(q, k, v, b, a)        [T, V]
//   mixed         = rms_norm(recalled) * silu(z)     with a norm for each head
//
// Only the mode `none` keeps the steps after the matmul. The others recompute them, at a cost in proportion to T.

#include "model/mixing_block.h"
#include "ops/fused.h"

namespace finetune {
namespace {

class DeltaRuleBlock final : public MixingBlock {
 public:
  DeltaRuleBlock(const DeltaRuleSpec& rule, const LayerContext& layer, size_t position, ops::Arena& kept)
      : MixingBlock(layer, position, kept),
        rule_(rule),
        keys_(rule.key_heads * rule.key_size),
        values_(out_proj_.in),
        kept_projected_(keep_matmul_output(kept, in_proj_.out)) {
    if (layer.setup.trains && layer.setup.recompute[layer.index] == Recompute::None) kept_steps_ = take_steps(kept);
  }

 private:
  enum Vector { kTaps, kALog, kDtBias };
  enum InnerNorm { kQNorm = kInnerNorms, kKNorm, kRecalledNorm };

  struct Steps {
    Tensor convolved;  // [T, 2 K + V]
    Tensor unit_qk;    // [T, 2 K]
    Tensor recalled;
    ops::DeltaMemory memory;  // not in generation
  };

  // Views of a tensor that has the projection's columns.
  struct Parts {
    Tensor qkv;
    Tensor z;
    Tensor b;
    Tensor a;
  };

  void mix_tokens(const Project& project) override {
    const Parts parts = projected(project);
    const Steps steps = kept_steps_ ? *kept_steps_ : take_steps(layer_.scratch);
    compute(parts, steps);
    ops::rms_norm(steps.recalled, norms_[kRecalledNorm], mixed_);
    ops::gate(ops::Gate::Silu, mixed_, parts.z, mixed_);
  }

  void compute(const Parts& parts, const Steps& steps) const {
    ops::convolve(convolution(), parts.qkv, steps.convolved);
    for_q_and_k([&](const ops::Norm& norm, ops::RowRange part) {
      ops::rms_norm(part.columns(steps.convolved), norm, part.columns(steps.unit_qk));
    });
    const ops::DeltaRule rule = delta_rule(parts, steps);
    cache() != nullptr ? ops::advance_delta_rule(rule, cache()->states, steps.recalled)
                       : ops::delta_rule(rule, steps.memory, steps.recalled);
  }

  void mix_tokens_backward(const Project& replay, const ops::Operand& d_projected,
                           const ops::LoraProduct& du) override {
    const Parts parts = projected(replay);
    const Steps steps = kept_steps_ ? *kept_steps_ : take_steps(layer_.scratch);
    if (!kept_steps_) compute(parts, steps);
    const Tensor d_ordered = rule_.grouped ? kept_or_new({}, all_, in_proj_.out) : d_projected.values;
    const Parts d = split(d_ordered);
    ops::rms_norm(steps.recalled, norms_[kRecalledNorm], d.z);  // until its gradient takes the place
    ops::gate_backward(ops::Gate::Silu, d_mixed_, d.z, parts.z, d_mixed_, d.z);
    ops::rms_norm_backward(d_mixed_, steps.recalled, norms_[kRecalledNorm], ops::Write::Replace, d_mixed_);

    const Tensor d_convolved = kept_or_new({}, all_, parts.qkv.size(1));
    const auto d_qkv = d_convolved.split_with_sizes({keys_, keys_, values_}, 1);
    ops::delta_rule_backward(delta_rule(parts, steps), steps.memory, d_mixed_, {d_qkv[0], d_qkv[1], d_qkv[2], d.b, d.a},
                             layer_.scratch);
    for_q_and_k([&](const ops::Norm& norm, ops::RowRange part) {
      ops::rms_norm_backward(part.columns(d_convolved), part.columns(steps.convolved), norm, ops::Write::Replace,
                             part.columns(d_convolved));
    });
    ops::convolve_backward(convolution(), d_convolved, parts.qkv, d.qkv);
    if (rule_.grouped)
      for_groups(d_projected.values, d_ordered,
                 [](const Tensor& part, const Tensor& place) { ops::copy(place, part); });
    ops::cast_to_fp8(d_projected);
    ops::multiply(d_projected.values, du);
  }

  // Computed anew, unless `project` is empty.
  Parts projected(const Project& project) const {
    const Tensor ordered = kept_or_new(kept_projected_, all_, in_proj_.out);
    if (!project) return split(ordered);
    const ops::Arena::Scope scope(layer_.scratch);
    const Tensor values = rule_.grouped ? kept_or_new({}, all_, in_proj_.out) : ordered;
    ops::fused::finish(project(values));
    if (rule_.grouped)
      for_groups(values, ordered, [](const Tensor& part, const Tensor& place) { ops::copy(part, place); });
    return split(ordered);
  }

  // A grouped projection has each key head's q, k, v and z, and then each key head's b and a. Calls body(one of those
  // six parts, its place in `ordered`).
  template <typename Body>
  void for_groups(const Tensor& grouped, const Tensor& ordered, const Body& body) const {
    const int64_t group = rule_.value_heads / rule_.key_heads;
    const std::vector<std::vector<int64_t>> modules = {
        {rule_.key_size, rule_.key_size, group * rule_.value_size, group * rule_.value_size}, {group, group}};
    int64_t first = 0;
    for (size_t index = 0; const Module& module : in_proj_.modules) {
      const Tensor by_head = grouped.narrow(1, module.first_out, module.out).unflatten(1, {rule_.key_heads, -1});
      for (const Tensor& part : by_head.split_with_sizes(modules[index++], 2)) {
        body(part, ordered.narrow(1, first, rule_.key_heads * part.size(2)).unflatten(1, {rule_.key_heads, -1}));
        first += rule_.key_heads * part.size(2);
      }
    }
  }

  template <typename Body>
  void for_q_and_k(const Body& body) const {
    body(norms_[kQNorm], ops::RowRange{0, keys_});
    body(norms_[kKNorm], ops::RowRange{keys_, keys_});
  }

  Parts split(const Tensor& ordered) const {
    const auto parts =
        ordered.split_with_sizes({(2 * keys_) + values_, values_, rule_.value_heads, rule_.value_heads}, 1);
    return {parts[0], parts[1], parts[2], parts[3]};
  }

  Steps take_steps(ops::Arena& arena) const {
    const auto take = [&](int64_t columns) { return arena.take({all_.count, columns}, layer_.setup.dtype); };
    Steps steps{take((2 * keys_) + values_), take(2 * keys_), take(values_)};
    if (cache() == nullptr)
      steps.memory = ops::DeltaMemory::take(arena, all_.count, rule_.value_heads, rule_.key_size, rule_.value_size,
                                            layer_.setup.dtype);
    return steps;
  }

  ops::Convolution convolution() const {
    return {
        *layer_.input.order, vectors_[kTaps], {}, /*activates=*/true, cache() != nullptr ? cache()->history : Tensor()};
  }

  ops::DeltaRule delta_rule(const Parts& parts, const Steps& steps) const {
    const auto qk = steps.unit_qk.chunk(2, 1);
    return {*layer_.input.order,
            {qk[0], qk[1], steps.convolved.slice(1, 2 * keys_), parts.b, parts.a},
            vectors_[kALog],
            vectors_[kDtBias],
            rule_.key_heads};
  }

  const DeltaRuleSpec& rule_;
  int64_t keys_;
  int64_t values_;
  Tensor kept_projected_;  // in the order of Parts
  std::optional<Steps> kept_steps_;
};

}  // namespace

std::unique_ptr<Block> make_block(const DeltaRuleSpec& spec, const LayerContext& layer, size_t position,
                                  ops::Arena& kept) {
  return std::make_unique<DeltaRuleBlock>(spec, layer, position, kept);
}

}  // namespace finetune
