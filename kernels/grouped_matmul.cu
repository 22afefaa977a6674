#include "kernels/common/expert_readers.cuh"

// A block computes one tile of the result, for slots of one expert. The block gathers those slots' rows and dequantises
// the expert's weights on their way into shared memory, so neither is ever written out, and an expert that no token
// chose is never read. Shared memory has two buffers: while warps multiply one, the loads for the other are in flight.
namespace finetune::kernels {

// A block's tile of the result, the terms that it adds in one step, and each warp's part of the tile.
template <int Rows, int Columns, int Depth, int WarpRows, int WarpColumns>
struct Tiling {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kDepth = Depth;
  static constexpr int kDown = WarpRows / kTile;
  static constexpr int kAcross = WarpColumns / kTile;
  static constexpr int kThreads = Rows / WarpRows * (Columns / WarpColumns) * kWarp;

  __device__ static int warp_row() {
    return static_cast<int>(threadIdx.x / kWarp) / (Columns / WarpColumns) * WarpRows;
  }
  __device__ static int warp_column() {
    return static_cast<int>(threadIdx.x / kWarp) % (Columns / WarpColumns) * WarpColumns;
  }
};

using TrainingTiling = Tiling<128, 128, 32, 64, 32>;
using DecodingTiling = Tiling<16, 64, 128, 16, 16>;  // few slots, so the time is that of reading the weights
using LoraTiling = Tiling<64, 16, 64, 16, 16>;       // few columns, so the time is that of reading the input
using FloatTiling = Tiling<32, 32, 32, 16, 16>;      // without tensor cores

namespace {

// A thread's share of one step's part of an operand.
template <typename T, int Rows, int Columns, int Threads, typename Reader>
class InFlight {
 public:
  __device__ void read(const Reader& reader, int row, int column) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) raw_[round] = reader.read(row + down(round), column + across());
  }
  __device__ void write(const Reader& reader, int row, Staged<T, Rows, Columns>& staged) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      reader.write(raw_[round], row + down(round), staged.at(down(round), across()));
  }

 private:
  static constexpr int kPacksAcross = Columns / kPack;
  static constexpr int kRounds = Rows * kPacksAcross / Threads;
  static_assert(Threads % kPacksAcross == 0 && kRounds * Threads == Rows * kPacksAcross);

  __device__ static int down(int round) { return ((round * Threads) + static_cast<int>(threadIdx.x)) / kPacksAcross; }
  __device__ static int across() { return static_cast<int>(threadIdx.x) % kPacksAcross * kPack; }

  typename Reader::Raw raw_[kRounds];
};

template <typename T, typename Size, bool Backward>
class GroupedTile {
 public:
  // A step's weights are staged as they are stored: [columns, terms] forward, and [terms, columns] backward.
  static constexpr int kWeightRows = Backward ? Size::kDepth : Size::kColumns;
  static constexpr int kWeightColumns = Backward ? Size::kColumns : Size::kDepth;

  struct Shared {
    Staged<T, Size::kRows, Size::kDepth> inputs[2];
    Staged<T, kWeightRows, kWeightColumns> weights[2];
    int rows[Size::kRows];  // of the input
  };

  __device__ GroupedTile(const GroupedMatmul& matmul, Shared& shared, int first, int count)
      : matmul_(matmul), shared_(shared), slots_(matmul.sorted.slots + first), count_(count) {}

  // Adds the product of x's gathered rows and the reader's matrix.
  template <typename Reader>
  __device__ void add(const Matrix& x, const Reader& reader) {
    const int slots_to_a_row = matmul_.sorted.count / static_cast<int>(x.rows);
    if (const int row = static_cast<int>(threadIdx.x); row < Size::kRows)
      shared_.rows[row] = row < count_ ? slots_[row] / slots_to_a_row : static_cast<int>(x.rows);
    __syncthreads();
    const InputReader<T> input{x, shared_.rows};
    InFlight<T, Size::kRows, Size::kDepth, Size::kThreads, InputReader<T>> inputs;
    InFlight<T, kWeightRows, kWeightColumns, Size::kThreads, Reader> weights;
    const auto read = [&](int term) {
      inputs.read(input, 0, term);
      weights.read(reader, Backward ? term : first_column(), Backward ? first_column() : term);
    };
    read(0);
#pragma unroll 1
    for (int term = 0, buffer = 0; term < x.columns; term += Size::kDepth, buffer ^= 1) {
      inputs.write(input, 0, shared_.inputs[buffer]);
      weights.write(reader, Backward ? term : first_column(), shared_.weights[buffer]);
      __syncthreads();  // also shows that every warp has finished with the other buffer
      if (term + Size::kDepth < x.columns) read(term + Size::kDepth);
      if (Size::warp_row() < count_) multiply(buffer);
    }
    __syncthreads();
  }

  // Each warp passes its sums through shared memory, 16 x 16 at a time, so that a thread has a pack of one row.
  __device__ void write(int expert) {
    using Sums = Staged<float, kTile, kTile>;
    static_assert(sizeof(Sums) * Size::kThreads / kWarp <= sizeof(shared_.inputs));
    Sums& sums = reinterpret_cast<Sums*>(shared_.inputs)[threadIdx.x / kWarp];
    const int own_row = static_cast<int>(threadIdx.x % kWarp / 2);
    const int own_column = static_cast<int>(threadIdx.x % 2 * kPack);
#pragma unroll
    for (int tile = 0; tile < Size::kDown * Size::kAcross; ++tile) {
      const int row = Size::warp_row() + (tile / Size::kAcross * kTile);
      if (row >= count_) break;
      tiles_[tile / Size::kAcross][tile % Size::kAcross].store(sums.values, Sums::kStride);
      __syncwarp();
      const Floats<kPack> values = load<kPack>(sums.at(own_row, own_column));
      __syncwarp();
      const int column = first_column() + Size::warp_column() + (tile % Size::kAcross * kTile) + own_column;
      if (row + own_row < count_) write_with_bias(values, expert, slots_[row + own_row], column);
    }
  }

 private:
  __device__ static int first_column() { return static_cast<int>(blockIdx.x) * Size::kColumns; }

  __device__ void multiply(int buffer) {
    auto& inputs = shared_.inputs[buffer];
    auto& weights = shared_.weights[buffer];
#pragma unroll
    for (int term = 0; term < Size::kDepth; term += kTile) {
      typename Tile<T>::template Right<!Backward> right[Size::kAcross];
#pragma unroll
      for (int across = 0; across < Size::kAcross; ++across) {
        const int column = Size::warp_column() + (across * kTile);
        right[across].load(Backward ? weights.at(term, column) : weights.at(column, term), weights.kStride);
      }
#pragma unroll
      for (int down = 0; down < Size::kDown; ++down) {
        typename Tile<T>::template Left<false> left;
        left.load(inputs.at(Size::warp_row() + (down * kTile), term), inputs.kStride);
#pragma unroll
        for (int across = 0; across < Size::kAcross; ++across) tiles_[down][across].add_product(left, right[across]);
      }
    }
  }

  __device__ void write_with_bias(Floats<kPack> values, int expert, int slot, int column) const {
    const Matrix& out = matmul_.out;
    if (matmul_.bias != nullptr) {
      const float weight = matmul_.bias_weights != nullptr ? matmul_.bias_weights[slot] : 1;
      const float* bias = matmul_.bias + (expert * out.columns) + column;
      for (int i = 0; i < kPack; ++i) values[i] += column + i < out.columns ? weight * bias[i] : 0;
    }
    write_pack<T>(out, slot, column, values);
  }

  const GroupedMatmul& matmul_;
  Shared& shared_;
  const int32_t* slots_;
  int count_;  // of the tile's rows that have slots
  Tile<T> tiles_[Size::kDown][Size::kAcross];
};

// Expert e's tiles are numbered from offsets[e] / rows + e. That leaves every expert enough numbers, and needs no
// table. A block whose number is a spare one does nothing.
template <typename T, typename Size, bool Backward>
__global__ void __launch_bounds__(Size::kThreads, 2) grouped_matmul_kernel(GroupedMatmul matmul) {
  using Format = ExpertMatrices::Format;
  const int32_t* offsets = matmul.sorted.offsets;
  const auto first_tile = [&](int of) { return (offsets[of] / Size::kRows) + of; };
  const int number = static_cast<int>(blockIdx.y);
  int expert = 0;
  for (int end = matmul.sorted.experts; end - expert > 1;) {
    const int middle = (expert + end) / 2;
    if (first_tile(middle) <= number) {
      expert = middle;
    } else {
      end = middle;
    }
  }
  const int first = offsets[expert] + ((number - first_tile(expert)) * Size::kRows);
  if (first >= offsets[expert + 1]) return;

  __shared__ typename GroupedTile<T, Size, Backward>::Shared shared;
  GroupedTile<T, Size, Backward> tile(matmul, shared, first, offsets[expert + 1] - first);
  if constexpr (!std::is_same_v<Size, LoraTiling>) {
    const ExpertMatrix weights{matmul.weights, expert};
    const float* code_values = share_values(matmul.codebook);
    if (matmul.weights.format == Format::FourBit && matmul.weights.columns % kPack == 0) {
      tile.add(matmul.x, CodeReader<T>{weights, code_values});
    } else if (matmul.weights.format == Format::Dense) {
      tile.add(matmul.x, DenseReader<T, false>{weights});
    } else if (matmul.weights.format != Format::Absent) {
      tile.add(matmul.x, QuantisedReader<T>{weights, code_values});
    }
  }
  if (matmul.factor.format != Format::Absent)
    tile.add(matmul.u, DenseReader<T, true>{{matmul.factor, expert}, matmul.scale});
  tile.write(expert);
}

template <typename T, typename Size, bool Backward>
void launch_grouped(const GroupedMatmul& matmul, Stream stream) {
  const Grid grid{ceil_div(matmul.out.columns, Size::kColumns),
                  (matmul.sorted.count / Size::kRows) + matmul.sorted.experts};
  launch<grouped_matmul_kernel<T, Size, Backward>>(grid, Size::kThreads, stream, matmul);
}

template <typename T, typename Size>
void launch_either_way(const GroupedMatmul& matmul, Stream stream) {
  (matmul.backward ? launch_grouped<T, Size, true> : launch_grouped<T, Size, false>)(matmul, stream);
}

}  // namespace

void grouped_matmul(const GroupedMatmul& matmul, Stream stream) {
  if (matmul.out.dtype == DType::Float32) return launch_either_way<float, FloatTiling>(matmul, stream);
  dispatch_16_bit(matmul.out.dtype, [&]<typename T>() {
    if (matmul.weights.format == ExpertMatrices::Format::Absent)
      return launch_either_way<T, LoraTiling>(matmul, stream);
    const bool few = !matmul.backward && matmul.sorted.count <= DecodingTiling::kRows * matmul.sorted.experts;
    (few ? launch_grouped<T, DecodingTiling, false> : launch_either_way<T, TrainingTiling>)(matmul, stream);
  });
}

}  // namespace finetune::kernels
