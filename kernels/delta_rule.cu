#include "kernels/common/delta_chunk.cuh"

// The forward pass. One kernel computes what does not depend on the state, for all chunks at once. A second, the scan,
// carries the state through a tree's chunks in registers. The state's columns are independent, so blocks divide them.
namespace finetune::kernels {
namespace {

template <typename T>
struct PreparingMemory {
  union {
    struct {
      Square<T> q;
      Square<T> k;
    } factors;
    Staged<float, kSide, kSide> lower;
  };
  Square<T> result;
  ChunkGates gates;
};

// By forward substitution in float32: each of the first 64 threads solves for one column, which stays in its registers.
template <typename T>
__device__ void invert(Staged<float, kSide, kSide>& lower, int count, Square<T>& inverse) {
  if (threadIdx.x >= kSide) return;
  const auto own = static_cast<int>(threadIdx.x);
  float column[kSide] = {};
#pragma unroll
  for (int row = 0; row < kSide; ++row) {
    if (row >= count) break;
    Floats<4> sums = {};
#pragma unroll
    for (int first = 0; first < row; first += 4) {
      const Floats<4> entries = load<4>(lower.at(row, first));
      for (int i = 0; i < 4; ++i) sums[i] += entries[i] * column[first + i];
    }
    column[row] = (row == own ? 1.0F : 0.0F) - (sums[0] + sums[1] + sums[2] + sums[3]);
    *inverse.at(row, own) = static_cast<T>(column[row]);
  }
}

// A block has one chunk and one value head.
template <typename T>
__global__ void __launch_bounds__(kSquareThreads, 2) delta_prepare_kernel(DeltaRule rule, DeltaChunks chunks) {
  auto& memory = large_shared<PreparingMemory<T>>();
  const auto head = static_cast<int>(blockIdx.y);
  const ChunkHead<T> own(rule, chunks, static_cast<int>(blockIdx.x), head);
  const int count = own.count;
  SquareShare<T> q[2] = {read_square<T>(own.of_keys(rule.q, 0)), read_square<T>(own.of_keys(rule.q, 1))};
  SquareShare<T> k[2] = {read_square<T>(own.of_keys(rule.k, 0)), read_square<T>(own.of_keys(rule.k, 1))};

  ChunkGates& gates = memory.gates;
  const auto token = static_cast<int>(threadIdx.x);
  const DeltaGates own_gates = token < count ? DeltaGates::of<T>(rule, own.chunk.first + token, head) : DeltaGates{};
  if (token < kSide) gates.beta[token] = own_gates.log_decay;  // until the running sums are taken
  __syncthreads();
  if (token < kSide) {
    float sum = 0;
#pragma unroll 16
    for (int earlier = 0; earlier < kSide; ++earlier) sum += earlier <= token ? gates.beta[earlier] : 0;
    gates.decay[token] = sum;
    if (token < count) own.decay(token) = sum;
  }

  SquareSums<T> scores;
  SquareSums<T> overlaps;
#pragma unroll
  for (int slice = 0; slice < 2; ++slice) {
    if (own.keys(slice) <= 0) break;
    __syncthreads();
    q[slice].write(memory.factors.q);
    k[slice].write(memory.factors.k);
    if (token < kSide) gates.beta[token] = own_gates.beta;
    __syncthreads();
    scores.template add<false, true>(memory.factors.q, memory.factors.k, count, count, own.keys(slice));
    overlaps.template add<false, true>(memory.factors.k, memory.factors.k, count, count, own.keys(slice));
  }
  __syncthreads();
  scores.for_each([&](int i, int j, float& score) { score *= gates.between(i, j); });
  scores.write(memory.result);
  overlaps.for_each([&](int i, int j, float& overlap) {
    *memory.lower.at(i, j) = i > j ? gates.beta[i] * overlap * gates.between(i, j) : 0;
  });
  __syncthreads();
  store_square(memory.result, own.of_tokens(chunks.scores));
  __syncthreads();
  invert(memory.lower, count, memory.result);
  __syncthreads();
  store_square(memory.result, own.of_tokens(chunks.inverses));
}

// A chunk's loads all start before its first matmul. The state is rounded to T only as a factor, and where it is
// stored.
template <typename T>
__global__ void __launch_bounds__(kSquareThreads, sizeof(T) == 2 ? 2 : 1)
    delta_scan_kernel(DeltaRule rule, DeltaChunks chunks, Matrix out) {
  auto& memory = large_shared<DeltaMemory<T>>();
  const int head = static_cast<int>(blockIdx.y) % rule.value_heads();
  const int slice = static_cast<int>(blockIdx.y) / rule.value_heads();
  SquareSums<T> state[2];  // by slice of the keys
  const auto end = static_cast<int>(chunks.trees[blockIdx.x + 1]);
#pragma unroll 1
  for (auto index = static_cast<int>(chunks.trees[blockIdx.x]); index < end; ++index) {
    const ChunkHead<T> own(rule, chunks, index, head);
    const int count = own.count;
    const int values = own.values(slice);
    if (own.chunk.is(DeltaChunk::kStarts) && own.chunk.state_in >= 0) {
      __syncthreads();  // this block stored the state
      own.for_key_slices([&](int half) {
        state[half] = memory.load(own.of_state(chunks.states, own.chunk.state_in, half, slice), memory.left);
      });
    }
    SquareShare<T> k[2] = {read_square<T>(own.of_keys(rule.k, 0)), read_square<T>(own.of_keys(rule.k, 1))};
    SquareShare<T> q[2] = {read_square<T>(own.of_keys(rule.q, 0)), read_square<T>(own.of_keys(rule.q, 1))};
    SquareShare<T> v = read_square<T>(own.of_values(rule.v, slice));
    __syncthreads();
    own.share_gates(memory.gates);

    SquareSums<T> recalled;  // k S, and then what the inverse multiplies
    SquareSums<T> result;
    own.for_key_slices([&](int half) {
      k[half].write(memory.left);
      q[half].write(memory.other);
      state[half].write(memory.right);
      __syncthreads();
      recalled.template add<false, false>(memory.left, memory.right, count, values, own.keys(half));
      result.template add<false, false>(memory.other, memory.right, count, values, own.keys(half));
      __syncthreads();
    });
    SquareShare<T> inverse = read_square<T>(own.of_tokens(chunks.inverses));
    SquareShare<T> scores = read_square<T>(own.of_tokens(chunks.scores));
    v.write(memory.other);
    __syncthreads();
    recalled.scale([&](int i) { return -memory.gates.since_start(i); });
    recalled += SquareSums<T>::of(memory.other);
    recalled.scale([&](int i) { return memory.gates.beta[i]; });
    recalled.write(memory.right);
    inverse.write(memory.left);
    __syncthreads();
    SquareSums<T> updates;
    updates.template add<false, false>(memory.left, memory.right, count, values, count);
    updates.write(memory.other);
    memory.put(scores, memory.left);
    store_square(memory.other, own.of_values(chunks.updates, slice));
    result.scale([&](int i) { return memory.gates.since_start(i); });
    result.template add<false, false>(memory.left, memory.other, count, values, count);
    updates.scale([&](int i) { return memory.gates.until_end(i); });
    updates.write(memory.right);
    memory.store(result, memory.other, own.of_values(out, slice));
    if (own.chunk.state_out < 0) continue;

    own.for_key_slices([&](int half) {
      k[half].write(memory.left);
      __syncthreads();
      state[half].scale([&](int /*i*/) { return memory.gates.whole(); });
      state[half].template add<true, false>(memory.left, memory.right, own.keys(half), values, count);
      state[half].write(memory.other);
      __syncthreads();
      store_square(memory.other, own.of_state(chunks.states, own.chunk.state_out, half, slice));
    });
  }
}

constexpr int kAdvancingThreads = 128;
constexpr int kKeyParts = 4;  // neighbouring threads that share a column of the state
constexpr int kAdvancedColumns = kAdvancingThreads / kKeyParts;

// A block has one sequence, one value head and some of its state's columns, which stay in registers.
template <typename T>
__global__ void __launch_bounds__(kAdvancingThreads)
    delta_advance_kernel(DeltaRule rule, const DeltaSequence* sequences, float* states, Matrix out) {
  constexpr int kOwn = kLargestDeltaKey / kKeyParts;
  const DeltaSequence sequence = sequences[blockIdx.x];
  const int head = static_cast<int>(blockIdx.y) % rule.value_heads();
  const int keys = rule.key_size();
  const int values = rule.value_size();
  const int wanted = (static_cast<int>(blockIdx.y) / rule.value_heads() * kAdvancedColumns) +
                     static_cast<int>(threadIdx.x / kKeyParts);
  const int column = at_most(wanted, values - 1);  // a thread beyond the end repeats the last, and stores nothing
  float* stored = states + (((sequence.slot * rule.value_heads()) + head) * keys * values) + column;
  const auto for_keys = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (const int key = (i * kKeyParts) + place_in_quad(); key < keys) body(i, key);
    }
  };
  const auto sum_of_quad = [](float value) {
    for (int distance = 1; distance < kKeyParts; distance *= 2) value += __shfl_xor_sync(0xFFFFFFFFU, value, distance);
    return value;
  };

  float state[kOwn] = {};
  if (sequence.position > 0) for_keys([&](int i, int key) { state[i] = stored[key * values]; });
#pragma unroll 1
  for (int64_t token = sequence.first; token < sequence.first + sequence.count; ++token) {
    const int first_key = head / rule.group() * keys;
    float k[kOwn] = {};
    float q[kOwn] = {};
    for_keys([&](int i, int key) {
      k[i] = static_cast<float>(row_of<T>(rule.k, token)[first_key + key]);
      q[i] = static_cast<float>(row_of<T>(rule.q, token)[first_key + key]);
    });
    const auto v = static_cast<float>(row_of<T>(rule.v, token)[(head * values) + column]);
    const DeltaGates gates = DeltaGates::of<T>(rule, token, head);
    const float decay = expf(gates.log_decay);
    float recalled = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) recalled += (state[i] *= decay) * k[i];
    const float update = gates.beta * (v - sum_of_quad(recalled));
    float result = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) result += (state[i] += k[i] * update) * q[i];
    result = sum_of_quad(result);
    if (wanted < values && place_in_quad() == 0)
      row_of<T>(out, token)[(head * values) + column] = static_cast<T>(result);
  }
  if (wanted < values) for_keys([&](int i, int key) { stored[key * values] = state[i]; });
}

}  // namespace

void delta_rule(const DeltaRule& rule, const DeltaChunks& chunks, const Matrix& out, Stream stream) {
  dispatch(out.dtype, [&]<typename T>() {
    launch<delta_prepare_kernel<T>, sizeof(PreparingMemory<T>)>({chunks.count, rule.value_heads()}, kSquareThreads,
                                                                stream, rule, chunks);
    launch<delta_scan_kernel<T>, sizeof(DeltaMemory<T>)>(scan_grid(rule, chunks), kSquareThreads, stream, rule, chunks,
                                                         out);
  });
}

void advance_delta_rule(const DeltaRule& rule, const DeltaSequence* sequences, int64_t count, float* states,
                        const Matrix& out, Stream stream) {
  const Grid grid{count, rule.value_heads() * ceil_div(rule.value_size(), kAdvancedColumns)};
  dispatch(out.dtype, [&]<typename T>() {
    launch<delta_advance_kernel<T>>(grid, kAdvancingThreads, stream, rule, sequences, states, out);
  });
}

}  // namespace finetune::kernels
