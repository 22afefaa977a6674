#include "kernels/common/expert_runs.cuh"
#include "kernels/common/ptx.cuh"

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

  __device__ static int warp() { return static_cast<int>(threadIdx.x / kWarp); }
  __device__ static int warp_row() { return warp() / (Columns / WarpColumns) * WarpRows; }
  __device__ static int warp_column() { return warp() % (Columns / WarpColumns) * WarpColumns; }
};

using TrainingTiling = Tiling<128, 128, 32, 64, 32>;
using DecodingTiling = Tiling<kFewSlots, 64, 128, 16, 16>;  // few slots, so the time is that of reading the weights
using LoraTiling = Tiling<64, 16, 64, 16, 16>;              // few columns, so the time is that of reading the input
using PlainTiling = Tiling<32, 32, 32, 16, 16>;             // for float32, and for odd shapes

template <typename T>
struct NoRun;  // in a matmul that has only LoRA's factor

namespace {

// How a block's threads divide a staged matrix into pieces of `Width` values. A thread has one piece in each round.
template <int Rows, int Columns, int Width, int Threads>
struct Pieces {
  static constexpr int kAcross = Columns / Width;
  static constexpr int kRounds = static_cast<int>(ceil_div(Rows * kAcross, Threads));

  __device__ static bool is_idle() { return Rows * kAcross < Threads && threadIdx.x >= Rows * kAcross; }
  __device__ static int row(int round) { return ((round * Threads) + static_cast<int>(threadIdx.x)) / kAcross; }
  __device__ static int column() { return static_cast<int>(threadIdx.x % kAcross) * Width; }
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
  };

  // `count` of the expert's slots are left, from `first` on.
  __device__ GroupedTile(const GroupedMatmul& matmul, Shared& shared, int expert, int first, int count)
      : matmul_(matmul), shared_(shared), expert_(expert), slots_(matmul.sorted.slots + first), count_(count) {}

  // Adds the product of x's gathered rows and the source's matrix. With `Packed`, x's rows are whole, aligned packs.
  // Beyond the last term the input is zero. Beyond the last slot or column, anything finite serves.
  template <typename Run, bool Packed>
  __device__ void add(const Matrix& x, const RunSource& source) {
    using OfInput = Pieces<Size::kRows, Size::kDepth, kPack, Size::kThreads>;
    using OfWeights = Pieces<kWeightRows, kWeightColumns, kRun, Size::kThreads>;
    const int depth = static_cast<int>(x.columns);
    const int slots_to_a_row = matmul_.sorted.count / static_cast<int>(x.rows);
    const T* rows[OfInput::kRounds];
    for (int round = 0; round < OfInput::kRounds; ++round)
      rows[round] = row_of<T>(x, slots_[at_most(OfInput::row(round), count_ - 1)] / slots_to_a_row) + OfInput::column();
    PackBits<T> inputs[OfInput::kRounds];
    Run runs[OfWeights::kRounds] = {};

    const auto read = [&](int term) {
      const int left = depth - term - OfInput::column();
#pragma unroll
      for (int round = 0; round < OfInput::kRounds; ++round) {
        if constexpr (Packed) {
          inputs[round] = left > 0 ? PackBits<T>::at(rows[round] + term) : PackBits<T>{};
        } else {
          inputs[round] = read_any_pack(rows[round] + term, left);
        }
      }
#pragma unroll
      for (int round = 0; round < OfWeights::kRounds && !OfWeights::is_idle(); ++round) {
        read_run(source, (Backward ? term : first_column()) + OfWeights::row(round),
                 (Backward ? first_column() : term) + OfWeights::column(), runs[round]);
      }
    };
    read(0);
#pragma unroll 1
    for (int term = 0, buffer = 0; term < depth; term += Size::kDepth, buffer ^= 1) {
#pragma unroll
      for (int round = 0; round < OfInput::kRounds; ++round)
        *reinterpret_cast<PackBits<T>*>(shared_.inputs[buffer].at(OfInput::row(round), OfInput::column())) =
            inputs[round];
#pragma unroll
      for (int round = 0; round < OfWeights::kRounds && !OfWeights::is_idle(); ++round)
        runs[round].write(source, shared_.weights[buffer].at(OfWeights::row(round), OfWeights::column()));
      __syncthreads();  // also shows that every warp has finished with the other buffer
      if (term + Size::kDepth < depth) read(term + Size::kDepth);
#pragma unroll
      for (int first = 0; first < Size::kDepth; first += kTile) multiply(buffer, first);
    }
    __syncthreads();
  }

  // A thread has pairs of neighbouring sums, as add_mma lays them out.
  __device__ void write() const {
    const Matrix& out = matmul_.out;
    const bool paired =
        out.columns % 2 == 0 && out.stride % 2 == 0 && reinterpret_cast<uintptr_t>(out.data) % sizeof(Pack<T, 2>) == 0;
    const float* bias = matmul_.bias + (matmul_.bias != nullptr ? expert_ * out.columns : 0);
#pragma unroll
    for (int strip = 0; strip < 2 * Size::kDown; ++strip) {
      const int row = Size::warp_row() + (strip * 8) + quad();
      if (row >= count_) break;
      const int slot = slots_[row];
      const float bias_weight = matmul_.bias_weights != nullptr ? matmul_.bias_weights[slot] : 1;
#pragma unroll
      for (int across = 0; across < 2 * Size::kAcross; ++across) {
        const int column = first_column() + Size::warp_column() + (across * 8) + (2 * place_in_quad());
        T* to = row_of<T>(out, slot) + column;
        Floats<2> values;
        for (int i = 0; i < 2 && column + i < out.columns; ++i) {
          values[i] = sums_[strip / 2][across][(strip % 2 * 2) + i];
          if (bias != nullptr) values[i] += bias_weight * bias[column + i];
          if (!paired) to[i] = static_cast<T>(values[i]);
        }
        if (paired && column < out.columns) store(to, values);
      }
    }
  }

 private:
  __device__ static int first_column() { return static_cast<int>(blockIdx.x) * Size::kColumns; }

  // An expert's rows run through its one or two parts.
  template <typename Run>
  __device__ void read_run(const RunSource& source, int row, int column, Run& run) const {
    const ExpertMatrices& all = source.matrices;
    if (row >= all.parts * all.rows || column >= all.columns) return;
    const int second = row >= all.rows ? 1 : 0;
    const auto index = (static_cast<uint32_t>(row - (second * all.rows)) * all.columns) + column;
    run.read(source, {(expert_ * all.parts) + second, index, all.columns - column});
  }

  // Adds 16 terms.
  __device__ void multiply(int buffer, int term) {
    auto& inputs = shared_.inputs[buffer];
    auto& weights = shared_.weights[buffer];
    if constexpr (std::is_same_v<T, float>) {
      static_assert(Size::kDown == 1 && Size::kAcross == 1);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = Size::warp_row() + (i % 4 / 2 * 8) + quad();
        const int column = Size::warp_column() + (i / 4 * 8) + (2 * place_in_quad()) + (i % 2);
        for (int k = term; k < term + kTile; ++k)
          sums_[0][i / 4][i % 4] += *inputs.at(row, k) * *(Backward ? weights.at(k, column) : weights.at(column, k));
      }
    } else {
      // A 16 x 16 tile is four matrices. add_mma takes the input's by rows first, and the weights' by terms first.
      const int lane = static_cast<int>(threadIdx.x % kWarp);
      const int first_half = lane / 8 % 2 * 8;
      const int second_half = lane / 16 * 8;
      Words<4> right[Size::kAcross];
#pragma unroll
      for (int across = 0; across < Size::kAcross; ++across) {
        const int column = Size::warp_column() + (across * kTile) + second_half;
        right[across] = load_matrices<Backward>(Backward ? weights.at(term + first_half + (lane % 8), column)
                                                         : weights.at(column + (lane % 8), term + first_half));
      }
#pragma unroll
      for (int down = 0; down < Size::kDown; ++down) {
        const int row = Size::warp_row() + (down * kTile) + first_half + (lane % 8);
        const Words<4> left = load_matrices<false>(inputs.at(row, term + second_half));
#pragma unroll
        for (int across = 0; across < 2 * Size::kAcross; ++across)
          add_mma<T>(sums_[down][across], left, right[across / 2][across % 2 * 2],
                     right[across / 2][(across % 2 * 2) + 1]);
      }
    }
  }

  const GroupedMatmul& matmul_;
  Shared& shared_;
  int expert_;
  const int32_t* slots_;
  int count_;
  float sums_[Size::kDown][2 * Size::kAcross][4] = {};
};

// Expert e's tiles are numbered from offsets[e] / rows + e. That leaves every expert enough numbers, and needs no
// table. A block whose number is a spare one does nothing.
template <typename T, typename Run, typename Size, bool Backward>
__global__ void __launch_bounds__(Size::kThreads, 2) grouped_matmul_kernel(GroupedMatmul matmul) {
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
  GroupedTile<T, Size, Backward> tile(matmul, shared, expert, first, offsets[expert + 1] - first);
  if constexpr (!std::is_same_v<Run, NoRun<T>>) {
    constexpr bool kPacked = !std::is_same_v<Run, AnyRun<T>>;
    tile.template add<Run, kPacked>(matmul.x, {matmul.weights, share_values(matmul.codebook), 1});
  }
  if (matmul.factor.format != ExpertMatrices::Format::Absent)
    tile.template add<FactorRun<T>, false>(matmul.u, {matmul.factor, nullptr, matmul.scale});
  tile.write();
}

template <typename T, typename Run, typename Size, bool Backward>
void launch_grouped(const GroupedMatmul& matmul, Stream stream) {
  const Grid grid{ceil_div(matmul.out.columns, Size::kColumns),
                  (matmul.sorted.count / Size::kRows) + matmul.sorted.experts};
  launch<grouped_matmul_kernel<T, Run, Size, Backward>>(grid, Size::kThreads, stream, matmul);
}

template <typename T, typename Run, typename Size>
void launch_either_way(const GroupedMatmul& matmul, Stream stream) {
  (matmul.backward ? launch_grouped<T, Run, Size, true> : launch_grouped<T, Run, Size, false>)(matmul, stream);
}

template <typename T, typename Run>
void launch_packed(const GroupedMatmul& matmul, Stream stream) {
  const bool few = !matmul.backward && matmul.sorted.count <= kFewSlots * matmul.sorted.experts;
  (few ? launch_grouped<T, Run, DecodingTiling, false> : launch_either_way<T, Run, TrainingTiling>)(matmul, stream);
}

}  // namespace

void grouped_matmul(const GroupedMatmul& matmul, Stream stream) {
  using Format = ExpertMatrices::Format;
  const Format format = matmul.weights.format;
  dispatch(matmul.out.dtype, [&]<typename T>() {
    if (format == Format::Absent)
      return launch_either_way<T, NoRun<T>, std::conditional_t<sizeof(T) == 2, LoraTiling, PlainTiling>>(matmul,
                                                                                                         stream);
    if constexpr (sizeof(T) == 2) {
      if (packable({matmul.x}) && matmul.weights.columns % kRun == 0) {
        if (format == Format::FourBit) return launch_packed<T, FourBitRun<T>>(matmul, stream);
        if (format == Format::EightBit) return launch_packed<T, EightBitRun<T>>(matmul, stream);
        return launch_packed<T, DenseRun<T>>(matmul, stream);
      }
    }
    launch_either_way<T, AnyRun<T>, PlainTiling>(matmul, stream);
  });
}

}  // namespace finetune::kernels
