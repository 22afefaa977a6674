#include <ATen/ops/softplus.h>

#include <ranges>

#include "ops/dispatch.h"
#include "ops/recurrence.h"

namespace finetune::ops {
namespace {

using kernels::DeltaChunk;

// The reference implementation: the recurrence itself, token by token in float32, for some of the value heads.
class DeltaReference {
 public:
  DeltaReference(const DeltaRule& rule, RowRange heads) : rule_(rule), heads_(heads) {}

  // A chunk's states before each token are all held in the backward pass, so only a few heads go at once.
  static void for_heads(const DeltaRule& rule, const std::function<void(const DeltaReference&)>& body) {
    constexpr int64_t kElements = 4 << 20;
    const auto& [q, k, v, b, a] = rule.tokens;
    const int64_t group = b.size(1) / rule.key_heads;
    const int64_t of_group = kernels::kChunkTokens * k.size(1) / rule.key_heads * v.size(1) / rule.key_heads;
    for_chunks(b.size(1), group * std::max<int64_t>(kElements / of_group, 1), [&](RowRange heads) {
      body({rule, heads});
    });
  }

  // [heads, key size, value size]; zeros without a state.
  Tensor load(const Tensor& states, int64_t index) const {
    const Tensor own = stored(states, std::max<int64_t>(index, 0));
    return index < 0 ? at::zeros(own.sizes(), own.options().dtype(at::kFloat))
                     : own.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  }
  Tensor stored(const Tensor& states, int64_t index) const {
    return heads_(states.view({-1, value_heads_, key_size_, states.size(-1)})[index]);
  }

  // Returns the final state.
  Tensor forward(RowRange tokens, Tensor state, const Tensor& out) const {
    for_chunks(tokens.count, kernels::kChunkTokens, [&](RowRange part) {
      const RowRange rows{tokens.first + part.first, part.count};
      const Inputs in = read(rows);
      const Tensor result = at::empty(in.v.sizes(), in.v.options());
      for (int64_t i = 0; i < rows.count; ++i) {
        state = step(in, i, state).after;
        result[i].copy_((in.q[i] * state).sum(1, /*keepdim=*/true));
      }
      by_head(out, rows).copy_(result.squeeze(2));
    });
    return state;
  }

  // Takes `gradient` from the final state's back to that of `state`, the first.
  Tensor backward(RowRange rows, const Tensor& state, Tensor gradient, const Tensor& d_out,
                  const DeltaTokens& to) const {
    const Inputs in = read(rows);
    std::vector<Tensor> states = {state};
    for (int64_t i = 0; i + 1 < rows.count; ++i) states.push_back(step(in, i, states.back()).after);
    const Tensor d_result = by_head(d_out, rows).to(at::kFloat).unsqueeze(2);
    const auto like = [](const Tensor& x) { return at::empty(x.sizes(), x.options()); };
    const Inputs d{like(in.q), like(in.k), like(in.v), like(in.beta), like(in.g)};
    for (int64_t i = rows.count; i-- > 0;) {
      const auto [decayed, error, after] = step(in, i, states[i]);
      gradient = gradient + (in.q[i] * d_result[i]);
      const Tensor d_update = (in.k[i] * gradient).sum(1, /*keepdim=*/true);
      d.q[i].copy_((after * d_result[i]).sum(2, /*keepdim=*/true));
      d.v[i].copy_(in.beta[i] * d_update);
      d.k[i].copy_(((gradient * in.beta[i] * error) - (decayed * d.v[i])).sum(2, /*keepdim=*/true));
      d.beta[i].copy_((d_update * error).sum(2, /*keepdim=*/true));
      gradient = gradient - (in.k[i] * d.v[i]);
      d.g[i].copy_((gradient * decayed).sum({1, 2}, /*keepdim=*/true));
      gradient = gradient * in.g[i].exp();
    }
    by_key_head(to.q, rows).copy_(d.q.squeeze(3).unflatten(1, {-1, group_}).sum(2));
    by_key_head(to.k, rows).copy_(d.k.squeeze(3).unflatten(1, {-1, group_}).sum(2));
    by_head(to.v, rows).copy_(d.v.squeeze(2));
    heads_.columns(rows(to.b)).copy_((d.beta * in.beta * (1 - in.beta)).flatten(1));
    heads_.columns(rows(to.a)).copy_(d.g.flatten(1) * -heads_(rule_.a_log).exp() * biased_a(rows).sigmoid());
    return gradient;
  }

 private:
  // [tokens, heads, ...], shaped to broadcast over a state: q and k as columns, v as a row, and the gates as scalars.
  struct Inputs {
    Tensor q;
    Tensor k;
    Tensor v;
    Tensor beta;
    Tensor g;
  };
  struct Step {
    Tensor decayed;
    Tensor error;
    Tensor after;
  };

  static Step step(const Inputs& in, int64_t token, const Tensor& before) {
    const Tensor decayed = before * in.g[token].exp();
    const Tensor error = in.v[token] - (in.k[token] * decayed).sum(1, /*keepdim=*/true);
    return {decayed, error, decayed + (in.k[token] * (in.beta[token] * error))};
  }

  Inputs read(RowRange rows) const {
    const auto& [q, k, v, b, a] = rule_.tokens;
    const auto column = [&](const Tensor& x) {
      return by_key_head(x, rows).to(at::kFloat).unsqueeze(2).expand({-1, -1, group_, -1}).flatten(1, 2).unsqueeze(3);
    };
    const auto scalar = [](const Tensor& x) { return x.unsqueeze(2).unsqueeze(3); };
    return {column(q), column(k), by_head(v, rows).to(at::kFloat).unsqueeze(2),
            scalar(heads_.columns(rows(b)).to(at::kFloat).sigmoid()),
            scalar(-heads_(rule_.a_log).exp() * at::softplus(biased_a(rows)))};
  }

  Tensor biased_a(RowRange rows) const {
    return heads_.columns(rows(rule_.tokens.a)).to(at::kFloat) + heads_(rule_.dt_bias);
  }
  Tensor by_head(const Tensor& x, RowRange rows) const {
    return heads_.columns(rows(x).unflatten(1, {value_heads_, -1}));
  }
  Tensor by_key_head(const Tensor& x, RowRange rows) const {
    return rows(x).unflatten(1, {rule_.key_heads, -1}).narrow(1, heads_.first / group_, heads_.count / group_);
  }

  const DeltaRule& rule_;
  RowRange heads_;
  int64_t value_heads_ = rule_.tokens.b.size(1);
  int64_t group_ = value_heads_ / rule_.key_heads;
  int64_t key_size_ = rule_.tokens.k.size(1) / rule_.key_heads;
};

// A lazy argument for bind_kernel.
auto chunks_of(const DeltaRule& rule, const DeltaMemory& memory) {
  return [&]() -> kernels::DeltaChunks {
    const TokenOrder& order = rule.order;
    return {static_cast<const DeltaChunk*>(order.placed_chunks.data_ptr()),
            raw(order.placed_trees),
            static_cast<int>(order.chunks.size()),
            static_cast<int>(order.tree_count),
            raw(memory.inverses),
            raw(memory.scores),
            raw(memory.decays),
            raw(memory.updates),
            raw(memory.states)};
  };
}

}  // namespace

kernels::DeltaTokens DeltaTokens::for_kernel() const { return {raw(q), raw(k), raw(v), raw(b), raw(a)}; }

kernels::DeltaRule DeltaRule::for_kernel() const {
  ensure(tokens.k.size(1) <= key_heads * kernels::kLargestDeltaKey, "the delta rule's keys fit its kernels");
  return {tokens.for_kernel(), raw(a_log), raw(dt_bias), static_cast<int>(key_heads)};
}

DeltaMemory DeltaMemory::take(Arena& arena, int64_t tokens, int64_t value_heads, int64_t key_size, int64_t value_size,
                              at::ScalarType dtype) {
  const int64_t states = std::max<int64_t>(tokens / kShortestRecurrentPrefix, 1);
  return {arena.take({tokens, value_heads * kernels::kChunkTokens}, dtype),
          arena.take({tokens, value_heads * kernels::kChunkTokens}, dtype),
          arena.take({tokens, value_heads}, at::kFloat), arena.take({tokens, value_heads * value_size}, dtype),
          arena.take({states * value_heads * key_size, value_size}, dtype)};
}

void delta_rule(const DeltaRule& rule, const DeltaMemory& memory, const Tensor& out) {
  ensure_alike(rule.tokens.v, {out, memory.updates});
  const auto reference = [&](const DeltaReference& heads) {
    Tensor state;
    for (const DeltaChunk& chunk : rule.order.chunks) {
      if (chunk.is(DeltaChunk::kStarts)) state = heads.load(memory.states, chunk.state_in);
      state = heads.forward({chunk.first, chunk.count}, state, out);
      if (chunk.state_out >= 0) heads.stored(memory.states, chunk.state_out).copy_(state);
    }
  };
  dispatch("the delta rule", {out}, bind_kernel(kernels::delta_rule, rule, chunks_of(rule, memory), out),
           bind_kernel(simd::cpu().delta_rule, rule, chunks_of(rule, memory), out),
           [&] { DeltaReference::for_heads(rule, reference); });
}

void delta_rule_backward(const DeltaRule& rule, const DeltaMemory& memory, const Tensor& d_out,
                         const DeltaTokens& gradients, Arena& scratch) {
  const Arena::Scope scope(scratch);
  const Tensor d_states = scratch.take(memory.states.sizes(), memory.states.scalar_type());
  const auto reference = [&](const DeltaReference& heads) {
    Tensor gradient;
    Tensor of_children;
    for (const DeltaChunk& chunk : rule.order.chunks | std::views::reverse) {
      if (chunk.is(DeltaChunk::kEnds)) gradient = heads.load(d_states, chunk.state_out);
      gradient = heads.backward({chunk.first, chunk.count}, heads.load(memory.states, chunk.state_in), gradient, d_out,
                                gradients);
      if (!chunk.is(DeltaChunk::kStarts) || chunk.state_in < 0) continue;
      of_children = of_children.defined() ? of_children + gradient : gradient;
      if (chunk.is(DeltaChunk::kFirstReader))
        heads.stored(d_states, chunk.state_in).copy_(std::exchange(of_children, Tensor()));
    }
  };
  dispatch("the delta rule's gradient", {gradients.q, gradients.k, gradients.v, gradients.b, gradients.a},
           bind_kernel(kernels::delta_rule_backward, rule, chunks_of(rule, memory), d_out, d_states, gradients),
           bind_kernel(simd::cpu().delta_rule_backward, rule, chunks_of(rule, memory), d_out, d_states, gradients),
           [&] { DeltaReference::for_heads(rule, reference); });
}

void advance_delta_rule(const DeltaRule& rule, const Tensor& states, const Tensor& out) {
  ensure_alike(rule.tokens.v, {out});
  const TokenOrder& order = rule.order;
  const auto sequences = [&] { return static_cast<const kernels::DeltaSequence*>(order.placed_sequences.data_ptr()); };
  const auto reference = [&](const DeltaReference& heads) {
    for (const auto& [first, count, slot, position] : order.sequences)
      heads.stored(states, slot)
          .copy_(heads.forward({first, count}, heads.load(states, position > 0 ? slot : DeltaChunk::kNoState), out));
  };
  dispatch("the delta rule, token by token", {out, states},
           bind_kernel(kernels::advance_delta_rule, rule, sequences, order.rows, states, out),
           bind_kernel(simd::cpu().advance_delta_rule, rule, sequences, order.rows, states, out),
           [&] { DeltaReference::for_heads(rule, reference); });
}

}  // namespace finetune::ops
