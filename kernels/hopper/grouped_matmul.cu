#include "kernels/common/expert_tile.cuh"
#include "kernels/common/hopper.cuh"

// The grouped matmul for an H100, whose tensor cores are too fast to be fed through registers. They read both factors
// from shared memory, and work on one step while the same threads dequantise the next step's weights.
//
// A step's products may still run during the next step. So with weights staged one step ahead and inputs two, there are
// three buffers of weights and four of inputs.
namespace finetune::kernels {
namespace {

using HopperTiling = Tiling<2 * kWarpgroupRows, 2 * kWarpgroupColumns, kLine, kTile, kWarpgroupColumns>;
constexpr int kHopperPacks = 4;  // in a run: half a line
constexpr int kInputBuffers = 4;
constexpr int kWeightBuffers = 3;

template <typename T>
struct HopperMemory {
  union {
    struct {
      Lines<T, HopperTiling::kRows> inputs[kInputBuffers];
      Lines<T, HopperTiling::kColumns> weights[kWeightBuffers];
    } terms;
    Staged<T, HopperTiling::kRows, HopperTiling::kColumns> result;
  };
  ExpertTile<HopperTiling> tile;
  ExpertTables tables;
};

// A step's weights are staged as they are stored: [columns, terms] forward, and [terms, columns] backward.
template <typename T, typename Run, bool Backward>
class HopperTile {
 public:
  using Size = HopperTiling;

  __device__ HopperTile(const GroupedMatmul& matmul, HopperMemory<T>& memory)
      : matmul_(matmul),
        memory_(memory),
        source_{matmul.weights, memory.tile.expert, &memory.tables, 1, &matmul.codebook} {
#pragma unroll
    for (int round = 0; round < OfInput::kRounds; ++round)
      rows_[round] =
          memory.tile.template input_row<T>(matmul.sorted, matmul.x, OfInput::row(round)) + OfInput::column();
  }

  __device__ void compute() {
    const auto steps = static_cast<int>(matmul_.x.columns / kLine);
    for (int step = 0; step < 2; ++step) copy_inputs(step, steps);
    Run run = read_weights(0);
    Run next = read_weights(1);
    add_lora();
    stage_weights(run, 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      finish_copies<1>();
      run = next;
      next = read_weights(step + 2);  // straight after the fence above, which waits for all loads
      __syncthreads();                // also shows that all warpgroups have finished the step before the last
      begin_products();
#pragma unroll
      for (int term = 0; term < kLine; term += kTile) multiply(step % kInputBuffers, step % kWeightBuffers, term);
      commit_products();
      copy_inputs(step + 2, steps);
      stage_weights(run, step + 1);
      finish_products<1>(sums_[0]);
    }
    finish_products<0>(sums_[0]);
    __syncthreads();
    memory_.tile.write(matmul_, sums_, memory_.result);
  }

 private:
  using OfInput = Pieces<Size::kRows, kLine, kPack, Size::kThreads>;

  struct Place {
    int row;
    int column;
  };

  // Two threads share a line. Backward, a warp reads 4 whole rows of the step, and still writes to all the banks.
  __device__ static Place place_of_run() {
    const auto lane = static_cast<int>(threadIdx.x % kWarp);
    const int column = lane % 2 * kHopperPacks * kPack;
    if (Backward) return {(warp_in_block() * 4) + (lane / 2 % 4), (lane / 8 * kLine) + column};
    return {static_cast<int>(threadIdx.x / 2), column};
  }

  __device__ static Place in_matrix(Place place, int term) {
    return {(Backward ? term : Size::first_column()) + place.row,
            (Backward ? Size::first_column() : term) + place.column};
  }

  // The addresses of a run's packs.
  __device__ auto packs_at(int buffer, Place place) const {
    return [=, &lines = memory_.terms.weights[buffer]](int pack) {
      return lines.pack(place.row + (place.column / kLine * kLine), (place.column % kLine / kPack) + pack);
    };
  }

  __device__ void copy_inputs(int step, int steps) const {
#pragma unroll
    for (int round = 0; round < OfInput::kRounds && step < steps; ++round) {
      start_copy(rows_[round] + (step * kLine),
                 memory_.terms.inputs[step % kInputBuffers].pack(OfInput::row(round), OfInput::column() / kPack));
    }
    commit_copies();
  }

  // Beyond the matrix, the last run repeats, and reaches no result that is stored.
  __device__ Run read_weights(int step) const {
    const ExpertMatrices& all = matmul_.weights;
    const Place place = in_matrix(place_of_run(), step * kLine);
    Run run;
    run.read(source_, source_.place_of(at_most(place.row, (all.parts * all.rows) - 1),
                                       at_most(place.column, all.columns - (kHopperPacks * kPack))));
    return run;
  }

  __device__ void stage_weights(const Run& run, int step) const {
    run.write(source_, packs_at(step % kWeightBuffers, place_of_run()));
  }

  __device__ void multiply(int inputs, int weights, int term) {
    const int first_row = Size::warp_row() / kWarpgroupRows * kWarpgroupRows;
    start_product<Backward>(sums_[0], memory_.terms.inputs[inputs].values[first_row],
                            memory_.terms.weights[weights].values[Size::warp_column()], term);
  }

  // Takes 16 ranks at a time, in the last buffers, while the first steps load. Half the threads stage each factor.
  __device__ void add_lora() {
    const RunSource factor{matmul_.factor, source_.expert, nullptr, matmul_.scale};
    const auto nth = static_cast<int>(threadIdx.x % Size::kColumns);
    const int ranks = matmul_.factor.format == ExpertMatrices::Format::Absent ? 0 : static_cast<int>(matmul_.u.columns);
#pragma unroll 1
    for (int rank = 0; rank < ranks; rank += kTile) {
      if (rank > 0) __syncthreads();  // another warpgroup may still be reading
      if (threadIdx.x < Size::kColumns) {
        const Place own = Backward ? Place{nth % kTile, nth / kTile * kTile} : Place{nth, 0};
        FactorRun<T> run = {};
        factor.read(in_matrix(own, rank).row, in_matrix(own, rank).column, run);
        run.write(factor, packs_at(kWeightBuffers - 1, own));
      } else {
        const int first = rank + (nth % 2 * kPack);
        const T* u = memory_.tile.template input_row<T>(matmul_.sorted, matmul_.u, nth / 2);
        *reinterpret_cast<PackBits<T>*>(memory_.terms.inputs[kInputBuffers - 1].pack(nth / 2, nth % 2)) =
            read_any_pack(u + first, ranks - first);
      }
      finish_copies<2>();
      __syncthreads();
      begin_products();
      multiply(kInputBuffers - 1, kWeightBuffers - 1, 0);
      commit_products();
      finish_products<0>(sums_[0]);
    }
  }

  const GroupedMatmul& matmul_;
  HopperMemory<T>& memory_;
  RunSource source_;
  const T* rows_[OfInput::kRounds];
  Size::Sums sums_ = {};
};

template <typename T, typename Run, bool Backward>
__global__ void __launch_bounds__(HopperTiling::kThreads, 1) hopper_grouped_matmul_kernel(GroupedMatmul matmul) {
  auto& memory = large_shared<HopperMemory<T>>();
  if (!memory.tile.find(matmul.sorted)) return;
  memory.tile.load(matmul, memory.tables);
  HopperTile<T, Run, Backward>(matmul, memory).compute();
}

template <typename T, typename Run>
void launch_on_hopper(const GroupedMatmul& matmul, Stream stream) {
  const auto run = [&]<bool Backward>() {
    launch<hopper_grouped_matmul_kernel<T, Run, Backward>, sizeof(HopperMemory<T>)>(
        HopperTiling::grid(matmul), HopperTiling::kThreads, stream, matmul);
  };
  matmul.backward ? run.template operator()<true>() : run.template operator()<false>();
}

}  // namespace

bool try_grouped_matmul_on_hopper(const GroupedMatmul& matmul, Stream stream) {
  using Format = ExpertMatrices::Format;
  const Format format = matmul.weights.format;
  if (!is_hopper() || matmul.x.columns % kLine != 0 || matmul.weights.columns % kLine != 0) return false;
  dispatch_16_bit(matmul.x.dtype, [&]<typename T>() {
    if (format == Format::FourBit) return launch_on_hopper<T, FourBitRun<T, kHopperPacks>>(matmul, stream);
    if (format == Format::EightBit) return launch_on_hopper<T, EightBitRun<T, kHopperPacks>>(matmul, stream);
    if (format == Format::Packed) return launch_on_hopper<T, PackedRun<T, kHopperPacks>>(matmul, stream);
    launch_on_hopper<T, DenseRun<T, kHopperPacks>>(matmul, stream);
  });
  return true;
}

}  // namespace finetune::kernels
