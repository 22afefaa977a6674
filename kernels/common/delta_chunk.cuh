#pragma once

#include "kernels/common/square.cuh"
#include "kernels/delta_rule.h"

// What the delta rule's kernels share. delta_rule.h has the mathematics.
namespace finetune::kernels {

static_assert(kChunkTokens == kSide && kLargestDeltaKey == 2 * kSide);

// One token's gates in one value head.
struct DeltaGates {
  float beta;
  float log_decay;  // g
  float slope;      // of g, by a

  template <typename T>
  __device__ static DeltaGates of(const DeltaRule& rule, int64_t token, int head) {
    const float x = static_cast<float>(row_of<T>(rule.a, token)[head]) + rule.dt_bias[head];
    const float rate = expf(rule.a_log[head]);
    return {sigmoid_of(static_cast<float>(row_of<T>(rule.b, token)[head])), -rate * (x > 20 ? x : log1pf(expf(x))),
            -rate * sigmoid_of(x)};
  }
};

// A chunk's gates, by token. Beyond the chunk's end, beta is 0 and G stays at its last value.
struct ChunkGates {
  float beta[kSide];
  float decay[kSide];  // G

  __device__ float since_start(int token) const { return __expf(decay[token]); }
  __device__ float until_end(int token) const { return __expf(decay[kSide - 1] - decay[token]); }
  __device__ float whole() const { return since_start(kSide - 1); }
  // D. The mask comes before the exponential, which would overflow above the diagonal.
  __device__ float between(int later, int earlier) const {
    return later >= earlier ? __expf(decay[later] - decay[earlier]) : 0;
  }
};

// The squares that one chunk has in one value head. A *slice* is 64 of a head's channels.
template <typename T>
class ChunkHead {
 public:
  __device__ ChunkHead(const DeltaRule& rule, const DeltaChunks& chunks, int index, int head)
      : chunk(chunks.chunks[index]), count(static_cast<int>(chunk.count)), rule_(rule), chunks_(chunks), head_(head) {}

  __device__ int keys(int slice) const { return rule_.key_size() - (slice * kSide); }  // may be 0 or less
  __device__ int values(int slice) const { return rule_.value_size() - (slice * kSide); }

  // Calls body(slice) for each slice that the keys have. Unrolled, so that arrays by slice stay in registers.
  template <typename Body>
  __device__ void for_key_slices(Body body) const {
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
      if (keys(slice) > 0) body(slice);
    }
  }

  __device__ Matrix of_keys(const Matrix& matrix, int slice) const {
    return square_of(matrix, chunk.first, (head_ / rule_.group() * rule_.key_size()) + (slice * kSide), count,
                     keys(slice));
  }
  __device__ Matrix of_values(const Matrix& matrix, int slice) const {
    return square_of(matrix, chunk.first, (head_ * rule_.value_size()) + (slice * kSide), count, values(slice));
  }
  __device__ Matrix of_tokens(const Matrix& matrix) const {
    return square_of(matrix, chunk.first, head_ * kSide, count, kSide);
  }
  // Empty without a state.
  __device__ Matrix of_state(const Matrix& states, int64_t state, int key_slice, int value_slice) const {
    const int64_t row = (((state * rule_.value_heads()) + head_) * rule_.key_size()) + (key_slice * kSide);
    return state < 0 ? Matrix{} : square_of(states, row, value_slice * kSide, keys(key_slice), values(value_slice));
  }

  __device__ float& decay(int token) const {
    return chunks_.decays[((chunk.first + token) * rule_.value_heads()) + head_];
  }

  // Each of the first 64 threads fills in one token.
  __device__ void share_gates(ChunkGates& gates) const {
    const auto token = static_cast<int>(threadIdx.x);
    if (token >= kSide) return;
    const int nearest = at_most(token, count - 1);
    const float beta = sigmoid_of(static_cast<float>(row_of<T>(rule_.b, chunk.first + nearest)[head_]));
    gates.decay[token] = decay(nearest);
    gates.beta[token] = token < count ? beta : 0;
  }

  DeltaChunk chunk;
  int count;

 private:
  const DeltaRule& rule_;
  const DeltaChunks& chunks_;
  int head_;
};

template <typename T>
struct DeltaMemory {
  Square<T> left;
  Square<T> right;
  Square<T> other;
  ChunkGates gates;
  float row_sums[3][2][kSide];  // by kind of sum, and by the half of the columns that a warp has

  // Both wait until the square's last readers are done, and until all have written.
  __device__ void put(const SquareSums<T>& sums, Square<T>& square) {
    __syncthreads();
    sums.write(square);
    __syncthreads();
  }
  __device__ void put(SquareShare<T>& share, Square<T>& square) {
    __syncthreads();
    share.write(square);
    __syncthreads();
  }

  __device__ void store(const SquareSums<T>& sums, Square<T>& through, const Matrix& part) {
    put(sums, through);
    store_square(through, part);
  }
  __device__ SquareSums<T> load(const Matrix& part, Square<T>& through) {
    SquareShare<T> share = read_square<T>(part);
    put(share, through);
    return SquareSums<T>::of(through);
  }
};

// A scan has a block for each tree, value head and slice of the values.
inline Grid scan_grid(const DeltaRule& rule, const DeltaChunks& chunks) {
  return {chunks.tree_count, rule.value_heads() * ceil_div(rule.value_size(), kSide)};
}

}  // namespace finetune::kernels
