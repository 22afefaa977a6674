#pragma once

#include "simd/isa/matmul.h"

// Flash attention. A task is one head of one row, and holds the scores of one block of queries and keys at a time.
namespace finetune::simd::ISA {

constexpr int64_t kQueryBlock = 48;
constexpr int64_t kKeyBlock = 384;
constexpr int64_t kScoreStride = kKeyBlock + 16;

// An online softmax: scores arrive in pieces, and each piece is weighted relative to the largest score so far.
struct RunningSoftmax {
  float peak = -INFINITY;
  float total = 0;

  // Turns scores, in whole vectors, into weights, and rescales the `sum` of earlier values to match.
  void add(float* scores, int64_t count, float* sum, int64_t width) {
    Floats peaks = splat(peak);
    for (int64_t i = 0; i < count; i += kLanes) peaks = larger(peaks, load(scores + i));
    const float largest = largest_of(peaks);
    const float reference = largest == -INFINITY ? 0 : largest;  // every score so far is masked
    Floats weights{};
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats weight = exp(load(scores + i) - reference);
      store(weight, scores + i);
      weights += weight;
    }
    const float fade = exp(splat(peak - reference))[0];
    for_vectors(width, [&](int64_t i, int64_t n) { store(fade * load(sum + i, n), sum + i, n); });
    total = (fade * total) + sum_of(weights);
    peak = largest;
  }

  void write(const float* sum, const Row& out, int64_t width) const {
    const float share = total == 0 ? 0 : 1 / total;
    for_vectors(width, [&](int64_t i, int64_t n) { out.store(share * load(sum + i, n), i, n); });
  }
};

class HeadTask {
 public:
  HeadTask(const Attention& call, int64_t task) : call_(call), row_(task / heads_), head_(task % heads_) {}

  [[gnu::flatten]] void forward() const {
    for_query_blocks([&](Range queries) {
      RunningSoftmax softmax[kQueryBlock];
      const Matrix sums = floats_in(sums_, queries.count, size_, size_);
      clear_row({sums, 0}, queries.count * size_);
      for_key_blocks(queries, [&](Range keys, const Matrix& scores) {
        for (int64_t i = 0; i < queries.count; ++i) {
          float* row = scores_ + (i * kScoreStride);
          for_scores(queries.first + i, keys, row,
                     [&](int64_t key, Floats score, Ints seen) { store(seen ? score : splat(-INFINITY), row + key); });
          softmax[i].add(row, keys.count, sums_ + (i * size_), size_);
        }
        multiply({{scores}, {block_of(call_.v, keys, shared_)}, sums, sums});
      });
      for (int64_t i = 0; i < queries.count; ++i) {
        softmax[i].write(sums_ + (i * size_), {block_of(call_.out, queries, own_), i}, size_);
        log_sum(queries.first + i) = softmax[i].peak + std::log(softmax[i].total);
      }
    });
  }

  // With weights p = exp(score - log_sum): d_score = p (d_out v' - d_out . out).
  [[gnu::flatten]] void backward(const AttentionGradients& gradients) const {
    const Range own_v{call_.q.columns + own_.first, size_};
    for (int64_t key = call_.key_offsets[row_]; key < call_.key_offsets[row_ + 1]; ++key) {
      for (const Range columns : {own_, own_v}) clear_row({block_of(gradients.by_head, {key, 1}, columns), 0}, size_);
    }
    for_query_blocks([&](Range queries) {
      const Matrix d_out = block_of(gradients.d_out, queries, own_);
      const Matrix dq = block_of(gradients.dq, queries, own_);
      for (int64_t i = 0; i < queries.count; ++i) {
        const Row out(block_of(call_.out, queries, own_), i);
        Floats products{};
        for_vectors(size_, [&](int64_t k, int64_t n) { products += out.load(k, n) * Row(d_out, i).load(k, n); });
        sums_[i] = sum_of(products);
        clear_row({dq, i}, size_);
      }
      for_key_blocks(queries, [&](Range keys, const Matrix& weights) {
        const Matrix d_scores = floats_in(d_scores_, queries.count, keys.count, kScoreStride);
        multiply({{d_out}, {block_of(call_.v, keys, shared_), true}, d_scores});
        for (int64_t i = 0; i < queries.count; ++i) {
          float* row = scores_ + (i * kScoreStride);
          float* d_row = d_scores_ + (i * kScoreStride);
          const float total = log_sum(queries.first + i);
          for_scores(queries.first + i, keys, row, [&](int64_t key, Floats score, Ints seen) {
            const Floats weight = seen ? exp(score - total) : Floats{};
            const Floats slope = call_.scale * soft_cap_slope(score, call_.soft_cap);
            store(weight, row + key);
            store(seen ? weight * (load(d_row + key) - sums_[i]) * slope : Floats{}, d_row + key);
          });
        }
        const Matrix dk = block_of(gradients.by_head, keys, own_);
        const Matrix dv = block_of(gradients.by_head, keys, own_v);
        multiply({{d_scores}, {block_of(call_.k, keys, shared_)}, dq, dq});
        multiply({{d_scores, true}, {block_of(call_.q, queries, own_)}, dk, dk});
        multiply({{weights, true}, {d_out}, dv, dv});
      });
    });
  }

 private:
  [[gnu::noinline]] static void multiply(const Matmul& call) { matmul_by_blocks(call, 1); }

  float& log_sum(int64_t query) const { return call_.log_sum[(query * heads_) + head_]; }

  Range seen_by(int64_t query) const {
    const int64_t end = call_.spans[(2 * query) + 1] + 1;
    const int64_t first = std::max(call_.spans[2 * query], call_.window > 0 ? end - call_.window : 0);
    return {first, end - first};
  }

  template <typename Body>
  void for_query_blocks(Body body) const {
    const int64_t end = call_.query_offsets[row_ + 1];
    for (int64_t first = call_.query_offsets[row_]; first < end; first += kQueryBlock) {
      body(Range{first, std::min(kQueryBlock, end - first)});
    }
  }

  // Calls body(keys, their raw scores) for the keys that any of the queries sees.
  template <typename Body>
  void for_key_blocks(Range queries, Body body) const {
    int64_t first = INT64_MAX;
    int64_t end = 0;
    for (int64_t query = queries.first; query < queries.end(); ++query) {
      first = std::min(first, seen_by(query).first);
      end = std::max(end, seen_by(query).end());
    }
    for (; first < end; first += kKeyBlock) {
      const Range keys{first, std::min(kKeyBlock, end - first)};
      const Matrix scores = floats_in(scores_, queries.count, keys.count, kScoreStride);
      multiply({{block_of(call_.q, queries, own_)}, {block_of(call_.k, keys, shared_), true}, scores});
      body(keys, scores);
    }
  }

  // Calls body(index among the keys, scaled and capped scores, which of them the query sees), for whole vectors.
  template <typename Body>
  void for_scores(int64_t query, Range keys, const float* raw, Body body) const {
    const Range seen = seen_by(query);
    const auto first = static_cast<int>(seen.first - keys.first);
    const auto end = static_cast<int>(std::min(seen.end(), keys.end()) - keys.first);
    for_vectors(keys.count, [&](int64_t key, int64_t n) {
      const Ints index = lane_numbers() + static_cast<int>(key);
      body(key, soft_capped(call_.scale * load(raw + key, n), call_.soft_cap), (index >= first) & (index < end));
    });
  }

  const Attention& call_;
  int64_t size_ = call_.head_size;
  int64_t heads_ = call_.q.columns / size_;
  int64_t row_;
  int64_t head_;
  Range own_{head_ * size_, size_};                                           // the head's columns of q
  Range shared_{head_ / (call_.q.columns / call_.k.columns) * size_, size_};  // the head's columns of k and v
  float* scores_ = workspace(Workspace::OfTask, ((2 * kScoreStride) + size_) * kQueryBlock);
  float* d_scores_ = scores_ + (kQueryBlock * kScoreStride);
  float* sums_ = d_scores_ + (kQueryBlock * kScoreStride);
};

inline void attend(const Attention& call) {
  parallel(call.rows * call.q.columns / call.head_size, [&](int64_t task) { HeadTask(call, task).forward(); });
}

inline void attend_backward(const Attention& call, const AttentionGradients& gradients) {
  parallel(call.rows * call.q.columns / call.head_size,
           [&](int64_t task) { HeadTask(call, task).backward(gradients); });
  const int64_t size = call.head_size;
  const int64_t group = call.q.columns / call.k.columns;
  for_rows(call.k.rows, gradients.by_head.columns, [&](int64_t key) {
    const Row shares(gradients.by_head, key);
    for (int64_t first = 0; first < 2 * call.k.columns; first += size) {
      const Row to(first < call.k.columns ? gradients.dk : gradients.dv, key);
      for_vectors(size, [&](int64_t i, int64_t n) {
        Floats sum{};
        for (int64_t head = 0; head < group; ++head) sum += shares.load((first * group) + (head * size) + i, n);
        to.store(sum, (first % call.k.columns) + i, n);
      });
    }
  });
}

// A task is one token's query heads that share a key head, so that its keys and values are fetched once.
inline void attend_to_cache(const Matrix& q, const kernels::CachedAttention& attention, const Matrix& out) {
  constexpr int64_t kKeysAtOnce = 64;
  constexpr int64_t kKeysAhead = 12;  // the table scatters the keys, so the hardware would not fetch the coming ones
  constexpr int64_t kHeadsAtOnce = 8;
  const int64_t size = attention.head_size;
  const int64_t kv_width = attention.cache.columns / 2;
  const int64_t kv_heads = kv_width / size;
  const int64_t group = q.columns / kv_width;
  const int64_t parts = count_pieces(group, kHeadsAtOnce);
  parallel(q.rows * kv_heads * parts, [&](int64_t task) {
    const int64_t token = task / parts / kv_heads;
    const int64_t kv_head = task / parts % kv_heads;
    const Range heads = piece(task % parts, kHeadsAtOnce, group);
    const Range columns{((kv_head * group) + heads.first) * size, heads.count * size};
    const int64_t end = attention.entries[token] + 1;
    const int64_t seen = std::min(attention.positions[token] + 1, attention.window > 0 ? attention.window : INT64_MAX);
    float* scores = workspace(Workspace::OfTask, kKeysAtOnce + (2 * columns.count) + (2 * kKeysAtOnce * size));
    float* keys = scores + kKeysAtOnce;
    float* values = keys + (kKeysAtOnce * size);
    float* queries = values + (kKeysAtOnce * size);
    float* sums = queries + columns.count;
    copy_row({block_of(q, {token, 1}, columns), 0}, {queries, DType::Float32}, columns.count);
    clear_row({sums, DType::Float32}, columns.count);
    RunningSoftmax softmax[kHeadsAtOnce];
    for (int64_t head = 0; attention.sinks != nullptr && head < heads.count; ++head)
      softmax[head] = {attention.sinks[(columns.first / size) + head], 1};
    const auto prefetch_entry = [&](int64_t index) {
      if (index >= end) return;
      for (const int64_t part : {int64_t{0}, kv_width})
        prefetch({attention.cache, attention.table[index]}, {part + (kv_head * size), size});
    };
    for (int64_t i = 0; i < kKeysAhead; ++i) prefetch_entry(end - seen + i);
    for (int64_t first = end - seen; first < end; first += kKeysAtOnce) {
      const int64_t count = std::min(kKeysAtOnce, end - first);
      with_type(attention.cache.dtype, [&](auto type) {
        for (int64_t i = 0; i < count; ++i) {
          prefetch_entry(first + i + kKeysAhead);
          const Row entry(Row(attention.cache, attention.table[first + i]).data + (kv_head * size * size_of(type)),
                          type);
          for_vectors(size, [&](int64_t k, int64_t n) {
            store(entry.load(k, n), keys + (i * size) + k, n);
            store(entry.load(kv_width + k, n), values + (i * size) + k, n);
          });
        }
      });
      for (int64_t head = 0; head < heads.count; ++head) {
        for_vectors(count, [&](int64_t i, int64_t n) {
          const Floats raw = dots(queries + (head * size), floats_in(keys + (i * size), n, size, size));
          const Floats capped = soft_capped(attention.scale * raw, attention.soft_cap);
          store(lane_numbers() < static_cast<int>(n) ? capped : splat(-INFINITY), scores + i);
        });
        softmax[head].add(scores, count, sums + (head * size), size);
        add_weighted_rows(scores, floats_in(values, count, size, size), sums + (head * size));
      }
    }
    for (int64_t head = 0; head < heads.count; ++head) {
      softmax[head].write(sums + (head * size), {block_of(out, {token, 1}, {columns.first + (head * size), size}), 0},
                          size);
    }
  });
}

}  // namespace finetune::simd::ISA
