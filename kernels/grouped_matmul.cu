#include "kernels/common/expert_tile.cuh"

// A block computes one tile of the result, for slots of one expert. The block gathers those slots' rows and dequantises
// the expert's weights on their way into shared memory, so neither is ever written out, and an expert that no token
// chose is never read. Shared memory has two buffers: while warps multiply one, the loads for the other are in flight.
namespace finetune::kernels {

using TrainingTiling = Tiling<128, 128, 32, 64, 32>;
using DecodingTiling = Tiling<kFewSlots, 64, 128, 16, 16>;  // few slots, so the time is that of reading the weights
using LoraTiling = Tiling<64, 16, 64, 16, 16>;              // few columns, so the time is that of reading the input
using PlainTiling = Tiling<32, 32, 32, 16, 16>;             // for float32, and for odd shapes

template <typename T>
struct NoRun;  // in a matmul that has only LoRA's factor

namespace {

template <typename T, typename Size, bool Backward>
class GroupedTile {
 public:
  // A step's weights are staged as they are stored: [columns, terms] forward, and [terms, columns] backward.
  static constexpr int kWeightRows = Backward ? Size::kDepth : Size::kColumns;
  static constexpr int kWeightColumns = Backward ? Size::kColumns : Size::kDepth;

  union Shared {
    struct {
      Staged<T, Size::kRows, Size::kDepth> inputs[2];
      Staged<T, kWeightRows, kWeightColumns> weights[2];
    } terms;
    Staged<T, Size::kRows, Size::kColumns> result;
  };

  __device__ GroupedTile(const GroupedMatmul& matmul, Shared& shared, const ExpertTile<Size>& tile)
      : matmul_(matmul), shared_(shared), tile_(tile) {}

  // Adds the product of x's gathered rows and the source's matrix. With `Aligned`, x's rows are whole, aligned packs.
  // Beyond the last term the input is zero. Beyond the last slot or column, anything finite serves.
  template <typename Run, bool Aligned>
  __device__ void add(const Matrix& x, const RunSource& source) {
    using OfInput = Pieces<Size::kRows, Size::kDepth, kPack, Size::kThreads>;
    using OfWeights = Pieces<kWeightRows, kWeightColumns, kRun, Size::kThreads>;
    const int depth = static_cast<int>(x.columns);
    const T* rows[OfInput::kRounds];
    for (int round = 0; round < OfInput::kRounds; ++round)
      rows[round] = tile_.template input_row<T>(matmul_.sorted, x, OfInput::row(round)) + OfInput::column();
    PackBits<T> inputs[OfInput::kRounds];
    Run runs[OfWeights::kRounds] = {};

    const auto read = [&](int term) {
      const int left = depth - term - OfInput::column();
#pragma unroll
      for (int round = 0; round < OfInput::kRounds; ++round) {
        if constexpr (Aligned) {
          inputs[round] = left > 0 ? PackBits<T>::at(rows[round] + term) : PackBits<T>{};
        } else {
          inputs[round] = read_any_pack(rows[round] + term, left);
        }
      }
#pragma unroll
      for (int round = 0; round < OfWeights::kRounds && !OfWeights::is_idle(); ++round) {
        source.read((Backward ? term : Size::first_column()) + OfWeights::row(round),
                    (Backward ? Size::first_column() : term) + OfWeights::column(), runs[round]);
      }
    };
    read(0);
#pragma unroll 1
    for (int term = 0, buffer = 0; term < depth; term += Size::kDepth, buffer ^= 1) {
#pragma unroll
      for (int round = 0; round < OfInput::kRounds; ++round)
        *reinterpret_cast<PackBits<T>*>(shared_.terms.inputs[buffer].at(OfInput::row(round), OfInput::column())) =
            inputs[round];
#pragma unroll
      for (int round = 0; round < OfWeights::kRounds && !OfWeights::is_idle(); ++round) {
        T* first = shared_.terms.weights[buffer].at(OfWeights::row(round), OfWeights::column());
        runs[round].write(source, [&](int pack) { return first + (pack * kPack); });
      }
      __syncthreads();  // also shows that every warp has finished with the other buffer
      if (term + Size::kDepth < depth) read(term + Size::kDepth);
#pragma unroll
      for (int first = 0; first < Size::kDepth; first += kTile) multiply(buffer, first);
    }
    __syncthreads();
  }

  __device__ void write() const { tile_.write(matmul_, sums_, shared_.result); }

 private:
  // Adds 16 terms.
  __device__ void multiply(int buffer, int term) {
    auto& inputs = shared_.terms.inputs[buffer];
    auto& weights = shared_.terms.weights[buffer];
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
  const ExpertTile<Size>& tile_;
  Size::Sums sums_ = {};
};

template <typename T, typename Run, typename Size, bool Backward>
__global__ void __launch_bounds__(Size::kThreads, 2) grouped_matmul_kernel(GroupedMatmul matmul) {
  __shared__ ExpertTile<Size> own;
  __shared__ ExpertTables tables;
  __shared__ typename GroupedTile<T, Size, Backward>::Shared shared;
  if (!own.find(matmul.sorted)) return;
  own.load(matmul, tables);
  GroupedTile<T, Size, Backward> tile(matmul, shared, own);
  if constexpr (!std::is_same_v<Run, NoRun<T>>) {
    constexpr bool kAligned = !std::is_same_v<Run, AnyRun<T>>;
    tile.template add<Run, kAligned>(matmul.x, {matmul.weights, own.expert, &tables, 1, &matmul.codebook});
  }
  if (matmul.factor.format != ExpertMatrices::Format::Absent)
    tile.template add<FactorRun<T>, false>(matmul.u, {matmul.factor, own.expert, nullptr, matmul.scale});
  tile.write();
}

template <typename T, typename Run, typename Size, bool Backward>
void launch_grouped(const GroupedMatmul& matmul, Stream stream) {
  launch<grouped_matmul_kernel<T, Run, Size, Backward>>(Size::grid(matmul), Size::kThreads, stream, matmul);
}

template <typename T, typename Run, typename Size>
void launch_either_way(const GroupedMatmul& matmul, Stream stream) {
  (matmul.backward ? launch_grouped<T, Run, Size, true> : launch_grouped<T, Run, Size, false>)(matmul, stream);
}

template <typename T, typename Run>
void launch_aligned(const GroupedMatmul& matmul, Stream stream) {
  if (!matmul.backward && matmul.sorted.count <= kFewSlots * matmul.sorted.experts)
    return launch_grouped<T, Run, DecodingTiling, false>(matmul, stream);
  if (!try_grouped_matmul_on_hopper(matmul, stream)) launch_either_way<T, Run, TrainingTiling>(matmul, stream);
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
        if (format == Format::FourBit) return launch_aligned<T, FourBitRun<T>>(matmul, stream);
        if (format == Format::EightBit) return launch_aligned<T, EightBitRun<T>>(matmul, stream);
        if (format == Format::Packed) return launch_aligned<T, PackedRun<T>>(matmul, stream);
        return launch_aligned<T, DenseRun<T>>(matmul, stream);
      }
    }
    launch_either_way<T, AnyRun<T>, PlainTiling>(matmul, stream);
  });
}

}  // namespace finetune::kernels
