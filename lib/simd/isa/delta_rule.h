#pragma once

#include <ranges>
#include <span>

#include "simd/isa/matmul.h"

// The gated delta rule, as kernels/delta_rule.h and kernels/delta_rule_backward.cu set it out. A task takes one key
// head through one tree's chunks, a value head at a time, and does its matmuls in float32.
namespace finetune::simd::ISA {

using kernels::DeltaChunk;
using kernels::DeltaChunks;
using kernels::DeltaRule;
using kernels::kChunkTokens;

struct DeltaGates {
  DeltaGates() = default;
  DeltaGates(const DeltaRule& rule, int64_t token, int64_t head) {
    const float x = Row(rule.a, token).load(head, 1)[0] + rule.dt_bias[head];
    const float rate = std::exp(rule.a_log[head]);
    beta = sigmoid(Row(rule.b, token).load(head, 1))[0];
    log_decay = -rate * (x > 20 ? x : std::log1p(std::exp(x)));
    slope = -rate * sigmoid(splat(x))[0];
  }

  float beta = 0;
  float log_decay = 0;
  float slope = 0;  // of log_decay, by a
};

// to[i] = factor(i) * from[i] for each row, plus what `to` held if `adds`.
template <typename Factor>
void scale_rows(const Matrix& from, Factor factor, const Matrix& to, bool adds = false) {
  for (int64_t row = 0; row < to.rows; ++row) {
    const Row source(from, row);
    const Row target(to, row);
    const float own = factor(row);
    for_vectors(to.columns, [&](int64_t i, int64_t n) {
      target.store((own * source.load(i, n)) + (adds ? target.load(i, n) : Floats{}), i, n);
    });
  }
}

inline float one(int64_t /*row*/) { return 1; }

inline float dot_rows(const Matrix& a, const Matrix& b, int64_t row) {
  Floats sums{};
  for_vectors(a.columns, [&](int64_t i, int64_t n) { sums += Row(a, row).load(i, n) * Row(b, row).load(i, n); });
  return sum_of(sums);
}

class DeltaTask {
 public:
  DeltaTask(const DeltaRule& rule, const DeltaChunks& chunks, int64_t tree, int64_t head)
      : rule_(rule),
        chunks_(chunks),
        head_(head),
        own_(chunks.chunks + chunks.trees[tree], chunks.chunks + chunks.trees[tree + 1]) {}

  [[gnu::flatten]] void forward(const Matrix& out) {
    for (const DeltaChunk& chunk : own_) {
      open(chunk);
      if (chunk.is(DeltaChunk::kStarts)) load_state(chunks_.states, chunk.state_in, state());
      const Matrix scores = square(0);
      const Matrix inverse = square(1);
      multiply({{of_keys(rule_.q)}, {of_keys(rule_.k), true}, scores});
      multiply({{of_keys(rule_.k)}, {of_keys(rule_.k), true}, inverse});
      decay_between(scores, 0, one);
      decay_between(inverse, 1, [&](int64_t i) { return -gates_[i].beta; });
      invert(inverse);
      scale_rows(scores, one, of_tokens(chunks_.scores));
      scale_rows(inverse, one, of_tokens(chunks_.inverses));

      const Matrix recalled = by_value(2);
      const Matrix updates = by_value(3);
      multiply({{of_keys(rule_.k)}, {state()}, recalled});
      scale_rows(
          recalled, [&](int64_t i) { return -gates_[i].beta * since_start_[i]; }, recalled);
      scale_rows(
          of_values(rule_.v), [&](int64_t i) { return gates_[i].beta; }, recalled, /*adds=*/true);
      multiply({{inverse}, {recalled}, updates});
      scale_rows(updates, one, of_values(chunks_.updates));

      const Matrix& result = recalled;
      multiply({{of_keys(rule_.q)}, {state()}, result});
      scale_rows(
          result, [&](int64_t i) { return since_start_[i]; }, result);
      multiply({{scores}, {updates}, result, result});
      scale_rows(result, one, of_values(out));
      if (chunk.state_out < 0) continue;
      scale_rows(
          updates, [&](int64_t i) { return until_end_[i]; }, updates);
      scale_rows(
          state(), [&](int64_t) { return whole(); }, state());
      multiply({{of_keys(rule_.k), true}, {updates}, state(), state()});
      scale_rows(state(), one, stored(chunks_.states, chunk.state_out));
    }
  }

  // state() is the gradient of a chunk's final state.
  [[gnu::flatten]] void backward(const Matrix& d_out, const Matrix& d_states, const kernels::DeltaTokens& gradients) {
    load_state({}, DeltaChunk::kNoState, state(1));  // the sum over one prefix's children so far
    for (const DeltaChunk& chunk : own_ | std::views::reverse) {
      open(chunk);
      if (chunk.is(DeltaChunk::kEnds)) load_state(d_states, chunk.state_out, state());
      load_state(chunks_.states, chunk.state_in, state(2));
      const Matrix gradient = by_value(0);
      const Matrix dv = by_value(1);
      const Matrix d_updates = by_value(2);
      scale_rows(of_values(d_out), one, gradient);
      multiply({{of_keys(rule_.k)}, {state()}, d_updates});
      scale_rows(
          d_updates, [&](int64_t i) { return until_end_[i]; }, d_updates);
      multiply({{of_tokens(chunks_.scores), true}, {gradient}, d_updates, d_updates});
      multiply({{of_tokens(chunks_.inverses), true}, {d_updates}, dv});
      scale_rows(
          dv, [&](int64_t i) { return gates_[i].beta; }, dv);
      scale_rows(dv, one, of_values(gradients.v));
      write_other_gradients(gradient, dv, gradients);
      if (chunk.state_in < 0) continue;

      scale_rows(
          state(), [&](int64_t) { return whole(); }, state());
      multiply({{of_keys(rule_.q), true}, {gradient}, state(), state()});
      multiply({{of_keys(rule_.k), true}, {dv}, state(), state()});
      if (!chunk.is(DeltaChunk::kStarts)) continue;
      scale_rows(state(), one, state(1), /*adds=*/true);
      if (!chunk.is(DeltaChunk::kFirstReader)) continue;
      scale_rows(state(1), one, stored(d_states, chunk.state_in));
      load_state({}, DeltaChunk::kNoState, state(1));
    }
  }

 private:
  static constexpr int64_t kStates = 3;
  static constexpr int64_t kParts = 7;  // matrices with a row for each token

  [[gnu::noinline]] static void multiply(const Matmul& call) { matmul_by_blocks(call, 1); }

  void open(const DeltaChunk& chunk) {
    tokens_ = {chunk.first, chunk.count};
    float sum = 0;
    for (int64_t i = 0; i < chunk.count; ++i) {
      gates_[i] = {rule_, chunk.first + i, head_};
      decays_[i] = sum += gates_[i].log_decay;
    }
    for_vectors(chunk.count, [&](int64_t i, int64_t n) {
      store(exp(load(&decays_[i], n)), &since_start_[i], n);
      store(exp(sum - load(&decays_[i], n)), &until_end_[i], n);
    });
  }

  // Multiplies by D and each row's factor, up to `gap` places before the diagonal. The rest becomes zero.
  template <typename Factor>
  void decay_between(const Matrix& matrix, int gap, Factor factor) const {
    for (int64_t row = 0; row < matrix.rows; ++row) {
      const Row values(matrix, row);
      for_vectors(matrix.columns, [&](int64_t i, int64_t n) {
        const Floats decayed = factor(row) * values.load(i, n) * exp(decays_[row] - load(&decays_[i], n));
        values.store(lane_numbers() + static_cast<int>(i + gap) <= static_cast<int>(row) ? decayed : Floats{}, i, n);
      });
    }
  }

  // From the strictly lower -A to (1 + A)^-1, a row at a time.
  static void invert(const Matrix& matrix) {
    for (int64_t row = 0; row < matrix.rows; ++row) {
      float* own = static_cast<float*>(matrix.data) + (row * matrix.stride);
      std::array<float, kChunkTokens> entries{};
      std::copy_n(own, row, entries.begin());
      for_vectors(row, [&](int64_t i, int64_t n) {
        Floats sums{};
        for (int64_t earlier = i; earlier < row; ++earlier)
          sums = multiply_add(splat(entries[earlier]), Row(matrix, earlier).load(i, n), sums);
        store(sums, own + i, n);
      });
      own[row] = 1;
    }
  }

  // Also multiplies `gradient` by exp(G), and `dv` by -exp(G), as the state's gradient needs them.
  void write_other_gradients(const Matrix& gradient, const Matrix& dv, const kernels::DeltaTokens& gradients) const {
    const Matrix q = of_keys(rule_.q);
    const Matrix k = of_keys(rule_.k);
    const Matrix updates = of_values(chunks_.updates);
    const Matrix e = square(2);
    const Matrix f = square(3);
    multiply({{gradient}, {updates, true}, e});
    multiply({{dv}, {updates, true}, f});
    decay_between(e, 0, one);
    decay_between(f, 1, [](int64_t) { return -1.0F; });
    std::array<float, kChunkTokens> of_beta{};
    for (int64_t i = 0; i < tokens_.count; ++i) of_beta[i] = dot_rows(dv, of_values(rule_.v), i);
    scale_rows(
        gradient, [&](int64_t i) { return since_start_[i]; }, gradient);
    scale_rows(
        dv, [&](int64_t i) { return -since_start_[i]; }, dv);

    const Matrix dq = part(4, rule_.key_size());
    const Matrix as_reader = part(5, rule_.key_size());
    const Matrix as_writer = part(6, rule_.key_size());
    multiply({{gradient}, {state(2), true}, dq});
    multiply({{dv}, {state(2), true}, as_reader});
    multiply({{updates}, {state(), true}, as_writer});
    scale_rows(
        as_writer, [&](int64_t i) { return until_end_[i]; }, as_writer);
    float dg = 0;
    for (int64_t i = 0; i < rule_.key_size(); ++i) dg += whole() * dot_rows(state(), state(2), i);
    for (int64_t i = 0; i < tokens_.count; ++i) dg += dot_rows(as_writer, k, i);
    multiply({{e}, {k}, dq, dq});
    multiply({{f}, {k}, as_reader, as_reader});
    multiply({{e, true}, {q}, as_writer, as_writer});
    multiply({{f, true}, {k}, as_writer, as_writer});

    for (int64_t i = tokens_.count; i-- > 0;) {
      const float read = dot_rows(as_reader, k, i);
      dg += dot_rows(dq, q, i) + read - dot_rows(as_writer, k, i);
      Row(gradients.a, tokens_.first + i).store(splat(dg * gates_[i].slope), head_, 1);
      Row(gradients.b, tokens_.first + i).store(splat((1 - gates_[i].beta) * (of_beta[i] + read)), head_, 1);
    }
    const bool adds = head_ % rule_.group() > 0;
    scale_rows(as_writer, one, as_reader, /*adds=*/true);
    scale_rows(dq, one, of_keys(gradients.q), adds);
    scale_rows(as_reader, one, of_keys(gradients.k), adds);
  }

  float whole() const { return since_start_[tokens_.count - 1]; }
  Matrix of_keys(const Matrix& matrix) const {
    return block_of(matrix, tokens_, {head_ / rule_.group() * keys_, keys_});
  }
  Matrix of_values(const Matrix& matrix) const { return block_of(matrix, tokens_, {head_ * values_, values_}); }
  Matrix of_tokens(const Matrix& matrix) const {
    return block_of(matrix, tokens_, {head_ * kChunkTokens, tokens_.count});
  }
  Matrix stored(const Matrix& states, int64_t index) const {
    return block_of(states, {((index * rule_.value_heads()) + head_) * keys_, keys_}, {0, values_});
  }
  void load_state(const Matrix& states, int64_t index, const Matrix& to) const {
    index < 0 ? clear_row({to, 0}, keys_ * values_) : scale_rows(stored(states, index), one, to);
  }

  // The workspace's matrices.
  Matrix state(int64_t index = 0) const {
    return floats_in(memory_ + (index * keys_ * values_), keys_, values_, values_);
  }
  Matrix part(int64_t index, int64_t columns) const {
    return floats_in(memory_ + (kStates * keys_ * values_) + (index * kChunkTokens * widest_), tokens_.count, columns,
                     columns);
  }
  Matrix square(int64_t index) const { return part(index, tokens_.count); }
  Matrix by_value(int64_t index) const { return part(index, values_); }

  const DeltaRule& rule_;
  const DeltaChunks& chunks_;
  int64_t head_;
  std::span<const DeltaChunk> own_;
  int64_t keys_ = rule_.key_size();
  int64_t values_ = rule_.value_size();
  int64_t widest_ = std::max<int64_t>({keys_, values_, kChunkTokens});
  float* memory_ = workspace(Workspace::OfTask, (kStates * keys_ * values_) + (kParts * kChunkTokens * widest_));
  // Of the open chunk.
  Range tokens_{};
  std::array<DeltaGates, kChunkTokens> gates_;
  std::array<float, kChunkTokens> decays_{};
  std::array<float, kChunkTokens> since_start_{};
  std::array<float, kChunkTokens> until_end_{};
};

// The value heads of a group add to one key head's gradients, and so belong to one thread.
template <typename Body>
void for_delta_tasks(const DeltaRule& rule, const DeltaChunks& chunks, Body body) {
  parallel(int64_t{chunks.tree_count} * rule.key_heads, [&](int64_t task) {
    for (int64_t nth = 0; nth < rule.group(); ++nth)
      body(DeltaTask(rule, chunks, task / rule.key_heads, (task % rule.key_heads * rule.group()) + nth));
  });
}

inline void delta_rule(const DeltaRule& rule, const DeltaChunks& chunks, const Matrix& out) {
  for_delta_tasks(rule, chunks, [&](DeltaTask task) { task.forward(out); });
}

inline void delta_rule_backward(const DeltaRule& rule, const DeltaChunks& chunks, const Matrix& d_out,
                                const Matrix& d_states, const kernels::DeltaTokens& gradients) {
  for_delta_tasks(rule, chunks, [&](DeltaTask task) { task.backward(d_out, d_states, gradients); });
}

// One token in one value head. `state` is [key size, value size].
[[gnu::flatten]] inline void advance_state(const DeltaRule& rule, int64_t token, int64_t head, float* state,
                                           const Matrix& out) {
  const int64_t keys = rule.key_size();
  const int64_t values = rule.value_size();
  std::array<float, kernels::kLargestDeltaKey> k{};
  std::array<float, kernels::kLargestDeltaKey> q{};
  const Range own{head / rule.group() * keys, keys};
  copy_row({block_of(rule.k, {token, 1}, own), 0}, {k.data(), DType::Float32}, keys);
  copy_row({block_of(rule.q, {token, 1}, own), 0}, {q.data(), DType::Float32}, keys);
  const DeltaGates gates(rule, token, head);
  const Floats decay = exp(splat(gates.log_decay));
  for_vectors(values, [&](int64_t i, int64_t n) {
    Floats recalled{};
    for (int64_t key = 0; key < keys; ++key)
      recalled = multiply_add(splat(k[key]), load(state + (key * values) + i, n), recalled);
    const Floats update = gates.beta * (Row(rule.v, token).load((head * values) + i, n) - (decay * recalled));
    Floats result{};
    for (int64_t key = 0; key < keys; ++key) {
      const Floats next = multiply_add(splat(k[key]), update, decay * load(state + (key * values) + i, n));
      store(next, state + (key * values) + i, n);
      result = multiply_add(splat(q[key]), next, result);
    }
    Row(out, token).store(result, (head * values) + i, n);
  });
}

inline void advance_delta_rule(const DeltaRule& rule, const kernels::DeltaSequence* sequences, int64_t count,
                               float* states, const Matrix& out) {
  const int64_t size = int64_t{rule.key_size()} * rule.value_size();
  parallel(count * rule.value_heads(), [&](int64_t task) {
    const kernels::DeltaSequence& sequence = sequences[task / rule.value_heads()];
    const int64_t head = task % rule.value_heads();
    float* state = states + (((sequence.slot * rule.value_heads()) + head) * size);
    if (sequence.position == 0) std::fill_n(state, size, 0);
    for (int64_t token = sequence.first; token < sequence.first + sequence.count; ++token)
      advance_state(rule, token, head, state, out);
  });
}

}  // namespace finetune::simd::ISA
