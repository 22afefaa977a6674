#include "kernels/common/delta_chunk.cuh"

// The backward pass. A scan goes through a tree's chunks from the last, with dS, the gradient of a chunk's final state:
//
//   d_updates  = scores' d_out + exp(G[L] - G) k dS
//   dv         = beta (inverse' d_updates)
//   dS         = exp(G[L]) dS + q' (exp(G) d_out) - k' (exp(G) dv)      which the children of a prefix add up
//
// A second kernel then takes all chunks at once. A key both reads the state and writes to it, and has a gradient from
// each role. With E = (d_out updates') D, and F = the strictly lower part of -(dv updates') D:
//
//   dq         = exp(G) d_out S' + E k
//   as_reader  = -exp(G) dv S' + F k
//   as_writer  = exp(G[L] - G) updates dS' + E' q + F' k
//
// G scales whatever reads by exp(G), and whatever writes by exp(-G). So dG = q . dq + k . as_reader - k . as_writer,
// and G[L] also gets what passes through the final state. Likewise, beta dbeta = v . dv + k . as_reader.
namespace finetune::kernels {
namespace {

template <typename T>
__global__ void __launch_bounds__(kSquareThreads, sizeof(T) == 2 ? 2 : 1)
    delta_scan_backward_kernel(DeltaRule rule, DeltaChunks chunks, Matrix d_out, Matrix d_states, Matrix dv) {
  auto& memory = large_shared<DeltaMemory<T>>();
  const int head = static_cast<int>(blockIdx.y) % rule.value_heads();
  const int slice = static_cast<int>(blockIdx.y) / rule.value_heads();
  SquareSums<T> d_state[2];      // by slice of the keys
  SquareSums<T> of_children[2];  // the sum over the children so far of one prefix
  const auto first = static_cast<int>(chunks.trees[blockIdx.x]);
#pragma unroll 1
  for (auto index = static_cast<int>(chunks.trees[blockIdx.x + 1]) - 1; index >= first; --index) {
    const ChunkHead<T> own(rule, chunks, index, head);
    const int count = own.count;
    const int values = own.values(slice);
    if (own.chunk.is(DeltaChunk::kEnds)) {
      __syncthreads();  // this block stored the gradient
      own.for_key_slices([&](int half) {
        d_state[half] = memory.load(own.of_state(d_states, own.chunk.state_out, half, slice), memory.left);
      });
    }
    SquareShare<T> k[2] = {read_square<T>(own.of_keys(rule.k, 0)), read_square<T>(own.of_keys(rule.k, 1))};
    SquareShare<T> scores = read_square<T>(own.of_tokens(chunks.scores));
    SquareShare<T> gradient = read_square<T>(own.of_values(d_out, slice));
    SquareShare<T> inverse = read_square<T>(own.of_tokens(chunks.inverses));
    __syncthreads();
    own.share_gates(memory.gates);
    gradient.write(memory.other);

    SquareSums<T> d_updates;
    own.for_key_slices([&](int half) {
      k[half].write(memory.left);
      d_state[half].write(memory.right);
      __syncthreads();
      d_updates.template add<false, false>(memory.left, memory.right, count, values, own.keys(half));
      __syncthreads();
    });
    SquareShare<T> q[2] = {read_square<T>(own.of_keys(rule.q, 0)), read_square<T>(own.of_keys(rule.q, 1))};
    scores.write(memory.left);
    __syncthreads();
    d_updates.scale([&](int i) { return memory.gates.until_end(i); });
    d_updates.template add<true, false>(memory.left, memory.other, count, values, count);
    d_updates.write(memory.right);
    memory.put(inverse, memory.left);
    SquareSums<T> d_values;
    d_values.template add<true, false>(memory.left, memory.right, count, values, count);
    d_values.scale([&](int i) { return memory.gates.beta[i]; });
    memory.store(d_values, memory.left, own.of_values(dv, slice));
    if (own.chunk.state_in < 0) continue;

    d_values.scale([&](int i) { return -memory.gates.since_start(i); });
    d_values.write(memory.right);
    SquareSums<T> faded = SquareSums<T>::of(memory.other);
    faded.scale([&](int i) { return memory.gates.since_start(i); });
    faded.write(memory.other);
    own.for_key_slices([&](int half) {
      d_state[half].scale([&](int /*i*/) { return memory.gates.whole(); });
      memory.put(k[half], memory.left);
      d_state[half].template add<true, false>(memory.left, memory.right, own.keys(half), values, count);
      memory.put(q[half], memory.left);
      d_state[half].template add<true, false>(memory.left, memory.other, own.keys(half), values, count);
      if (own.chunk.is(DeltaChunk::kStarts)) {
        d_state[half] += of_children[half];
        of_children[half] = own.chunk.is(DeltaChunk::kFirstReader) ? SquareSums<T>() : d_state[half];
      }
      if (own.chunk.is(DeltaChunk::kFirstReader))
        memory.store(d_state[half], memory.left, own.of_state(d_states, own.chunk.state_in, half, slice));
    });
  }
}

// The gradients of q, k, b and a, in one chunk and one value head.
template <typename T>
class ChunkGradients {
 public:
  __device__ ChunkGradients(const DeltaRule& rule, const DeltaChunks& chunks, const DeltaTokens& gradients, int head)
      : rule_(rule),
        chunks_(chunks),
        gradients_(gradients),
        head_(head),
        own_(rule, chunks, static_cast<int>(blockIdx.x), head) {}

  __device__ void compute(const Matrix& d_out, const Matrix& d_states) {
    __syncthreads();
    own_.share_gates(memory_.gates);
    compute_token_products(d_out);
#pragma unroll 1
    for (int half = 0; own_.keys(half) > 0; ++half) compute_keys(d_out, d_states, half);
    compute_gates();
  }

 private:
  enum RowSum { kDecay, kBeta, kFinalState };

  __device__ void add_dots(RowSum sum, float factor, const SquareSums<T>& sums, Square<T>& square) {
    const Floats<2> dots = sums.dot_rows(square);
    for (int half = 0; half < 2; ++half) row_sums_[sum][half] += factor * dots[half];
  }

  __device__ void stage(SquareShare<T>& left, SquareShare<T>& right, SquareShare<T>& other) const {
    __syncthreads();
    left.write(memory_.left);
    right.write(memory_.right);
    other.write(memory_.other);
    __syncthreads();
  }

  // E and F.
  __device__ void compute_token_products(const Matrix& d_out) {
    const int count = own_.count;
#pragma unroll 1
    for (int slice = 0; own_.values(slice) > 0; ++slice) {
      SquareShare<T> gradient = read_square<T>(own_.of_values(d_out, slice));
      SquareShare<T> updates = read_square<T>(own_.of_values(chunks_.updates, slice));
      SquareShare<T> dv = read_square<T>(own_.of_values(gradients_.v, slice));
      SquareShare<T> v = read_square<T>(own_.of_values(rule_.v, slice));
      stage(gradient, updates, dv);
      e_.template add<false, true>(memory_.left, memory_.right, count, count, own_.values(slice));
      f_.template add<false, true>(memory_.other, memory_.right, count, count, own_.values(slice));
      memory_.put(v, memory_.left);
      add_dots(kBeta, 1, SquareSums<T>::of(memory_.left), memory_.other);
    }
    e_.for_each([&](int i, int j, float& sum) { sum *= memory_.gates.between(i, j); });
    f_.for_each([&](int i, int j, float& sum) { sum *= i > j ? -memory_.gates.between(i, j) : 0; });
  }

  __device__ void compute_keys(const Matrix& d_out, const Matrix& d_states, int half) {
    const int count = own_.count;
    const int keys = own_.keys(half);
    SquareSums<T> dq;
    SquareSums<T> as_reader;
    SquareSums<T> as_writer;
#pragma unroll 1
    for (int slice = 0; own_.values(slice) > 0; ++slice) {
      const int values = own_.values(slice);
      SquareShare<T> gradient = read_square<T>(own_.of_values(d_out, slice));
      SquareShare<T> state = read_square<T>(own_.of_state(chunks_.states, own_.chunk.state_in, half, slice));
      SquareShare<T> dv = read_square<T>(own_.of_values(gradients_.v, slice));
      SquareShare<T> updates = read_square<T>(own_.of_values(chunks_.updates, slice));
      SquareShare<T> d_state = read_square<T>(own_.of_state(d_states, own_.chunk.state_out, half, slice));
      stage(gradient, state, dv);
      dq.template add<false, true>(memory_.left, memory_.right, count, keys, values);
      as_reader.template add<false, true>(memory_.other, memory_.right, count, keys, values);
      __syncthreads();
      updates.write(memory_.left);
      d_state.write(memory_.other);
      __syncthreads();
      as_writer.template add<false, true>(memory_.left, memory_.other, count, keys, values);
      add_dots(kFinalState, memory_.gates.whole(), SquareSums<T>::of(memory_.right), memory_.other);
    }
    SquareShare<T> k = read_square<T>(own_.of_keys(rule_.k, half));
    SquareShare<T> q = read_square<T>(own_.of_keys(rule_.q, half));
    dq.scale([&](int i) { return memory_.gates.since_start(i); });
    as_reader.scale([&](int i) { return -memory_.gates.since_start(i); });
    as_writer.scale([&](int i) { return memory_.gates.until_end(i); });
    __syncthreads();
    k.write(memory_.left);
    q.write(memory_.right);
    e_.write(memory_.other);
    __syncthreads();
    add_dots(kFinalState, 1, as_writer, memory_.left);
    dq.template add<false, false>(memory_.other, memory_.left, count, keys, count);
    as_writer.template add<true, false>(memory_.other, memory_.right, count, keys, count);
    memory_.put(f_, memory_.other);
    as_reader.template add<false, false>(memory_.other, memory_.left, count, keys, count);
    as_writer.template add<true, false>(memory_.other, memory_.left, count, keys, count);
    add_dots(kDecay, 1, dq, memory_.right);
    add_dots(kDecay, 1, as_reader, memory_.left);
    add_dots(kDecay, -1, as_writer, memory_.left);
    add_dots(kBeta, 1, as_reader, memory_.left);
    as_reader += as_writer;
    add_to_key_head(dq, as_reader, half);
  }

  // The value heads of a group come in turn. The same thread stores and reads each pack.
  __device__ void add_to_key_head(SquareSums<T>& dq, SquareSums<T>& dk, int half) const {
    const Matrix q_part = own_.of_keys(gradients_.q, half);
    const Matrix k_part = own_.of_keys(gradients_.k, half);
    if (head_ % rule_.group() > 0) {
      SquareShare<T> q_before = read_square<T>(q_part);
      SquareShare<T> k_before = read_square<T>(k_part);
      memory_.put(q_before, memory_.right);
      memory_.put(k_before, memory_.left);
      dq += SquareSums<T>::of(memory_.right);
      dk += SquareSums<T>::of(memory_.left);
    }
    __syncthreads();
    dq.write(memory_.right);
    dk.write(memory_.left);
    __syncthreads();
    store_square(memory_.right, q_part);
    store_square(memory_.left, k_part);
  }

  // A token's g is in its own G and in every later one.
  __device__ void compute_gates() const {
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      float sum = row_sums_[i / 2][i % 2];
      for (int distance = 1; distance < 4; distance *= 2) sum += __shfl_xor_sync(0xFFFFFFFFU, sum, distance);
      if (place_in_quad() == 0) memory_.row_sums[i / 2][warp_in_block() / 4][SquareSums<T>::row(i % 2)] = sum;
    }
    __syncthreads();
    const auto token = static_cast<int>(threadIdx.x);
    if (token >= own_.count) return;
    const DeltaGates gates = DeltaGates::of<T>(rule_, own_.chunk.first + token, head_);
    const auto total = [&](RowSum sum, int row) {
      return memory_.row_sums[sum][0][row] + memory_.row_sums[sum][1][row];
    };
    float dg = 0;
#pragma unroll 16
    for (int row = 0; row < kSide; ++row) dg += total(kFinalState, row) + (row >= token ? total(kDecay, row) : 0);
    row_of<T>(gradients_.a, own_.chunk.first + token)[head_] = static_cast<T>(dg * gates.slope);
    row_of<T>(gradients_.b, own_.chunk.first + token)[head_] = static_cast<T>((1 - gates.beta) * total(kBeta, token));
  }

  const DeltaRule& rule_;
  const DeltaChunks& chunks_;
  const DeltaTokens& gradients_;
  int head_;
  ChunkHead<T> own_;
  DeltaMemory<T>& memory_ = large_shared<DeltaMemory<T>>();
  SquareSums<T> e_;
  SquareSums<T> f_;
  float row_sums_[3][2] = {};  // the thread's shares, by RowSum and by its two rows
};

// A block has one chunk and one key head.
template <typename T>
__global__ void __launch_bounds__(kSquareThreads, sizeof(T) == 2 ? 2 : 1)
    delta_gradients_kernel(DeltaRule rule, DeltaChunks chunks, Matrix d_out, Matrix d_states, DeltaTokens gradients) {
#pragma unroll 1
  for (int nth = 0; nth < rule.group(); ++nth)
    ChunkGradients<T>(rule, chunks, gradients, (static_cast<int>(blockIdx.y) * rule.group()) + nth)
        .compute(d_out, d_states);
}

}  // namespace

void delta_rule_backward(const DeltaRule& rule, const DeltaChunks& chunks, const Matrix& d_out, const Matrix& d_states,
                         const DeltaTokens& gradients, Stream stream) {
  dispatch(d_out.dtype, [&]<typename T>() {
    launch<delta_scan_backward_kernel<T>, sizeof(DeltaMemory<T>)>(scan_grid(rule, chunks), kSquareThreads, stream, rule,
                                                                  chunks, d_out, d_states, gradients.v);
    launch<delta_gradients_kernel<T>, sizeof(DeltaMemory<T>)>({chunks.count, rule.key_heads}, kSquareThreads, stream,
                                                              rule, chunks, d_out, d_states, gradients);
  });
}

}  // namespace finetune::kernels
