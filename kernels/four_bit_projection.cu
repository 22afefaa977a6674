#include "kernels/common/codes.cuh"
#include "kernels/common/ptx.cuh"

// Decoding's matmul, whose speed is limited by reading the codes.
//
// The weight is the tensor cores' left operand, in tiles of 16 rows, and the tokens are the right operand, in tiles of
// 8. A block has a few tiles of each. Its warps take the columns in turn, 128 per iteration, and their sums are added
// at the end. In each iteration a thread reads 16 bytes of each of its rows: 32 weights, which share a scale. A sum's
// terms may be in any order, so the weights go to the tensor cores as loaded, and the thread reads the same 32 columns
// of x.
//
// One look-up turns a byte of codes into a pair, which is then scaled in 16 bits. Each weight is thus rounded three
// times, and has 1.7 times the error of a weight from dequantise_four_bit, which rounds once.
namespace finetune::kernels {
namespace {

constexpr int kProjectionWarps = 8;
constexpr int kProjectionThreads = kProjectionWarps * kWarp;
constexpr int kStepColumns = 4 * kProjectionMultiple;
static_assert(kProjectionThreads == kScaleLevels, "a thread fills one entry of each table");

template <int Rows>
union ProjectionMemory {
  struct {
    Words<4> pairs[256][kWarp / 4];  // by byte: a copy for each lane, in that lane's own bank
    float levels[kScaleLevels];
  } tables;
  float sums[kProjectionWarps][8][Rows + 4];  // of one tile of tokens, padded to spread a warp over the banks
};

// What a thread reads of one row per iteration. The scale's parts are combined only on use, so that no load waits for
// another.
struct CodeRun {
  Words<4> codes;
  float absmax;  // the block's scale, or under double quantisation its group's
  uint32_t level;
};

// `run` counts runs of 32 weights in the flattened matrix, and so fits in 32 bits.
__device__ CodeRun read_codes(const FourBitProjection::Module& module, uint32_t run) {
  const BlockScales& scales = module.scales;
  const uint32_t block = run / (kBlockSize / kProjectionMultiple);
  const bool twice = scales.quantised != nullptr;
  return {read_once<Words<4>>(reinterpret_cast<const Words<4>*>(module.codes) + run),
          (twice ? scales.group_absmax : scales.absmax)[twice ? block / kScaleGroup : block],
          twice ? scales.quantised[block] : 0U};
}

// The module that this block's rows belong to.
struct OwnRows {
  FourBitProjection::Module module;
  int first_row;  // within the module
  int first_out;  // the module's first column in y
};

// The indices are constants, since a variable index would copy the kernel's arguments to local memory.
__device__ OwnRows find_rows(const FourBitProjection& projection, int rows) {
  OwnRows own{projection.modules[0], static_cast<int>(blockIdx.x) * rows, 0};
#pragma unroll
  for (int next = 1; next < LoraModules::kMost; ++next) {
    const int padded = static_cast<int>(ceil_div(own.module.outs, rows)) * rows;
    if (own.first_row < padded) break;
    own = {projection.modules[next], own.first_row - padded, own.first_out + own.module.outs};
  }
  return own;
}

template <typename T, int RowTiles, int TokenTiles>
class ProjectionBlock {
 public:
  static constexpr int kRows = RowTiles * 16;

  struct Step {
    CodeRun rows[RowTiles][2];  // the quad's row of each tile, and the one 8 below
  };

  __device__ ProjectionBlock(const Matrix& x, const FourBitProjection& projection, ProjectionMemory<kRows>& memory)
      : x_(x), own_(find_rows(projection, kRows)), memory_(memory) {}

  // Columns past the end repeat the last run, and are multiplied by zeros of x.
  __device__ Step read(int first_column) const {
    const auto runs = static_cast<uint32_t>(columns() / kProjectionMultiple);
    const auto run = at_most<uint32_t>((first_column / kProjectionMultiple) + place_in_quad(), runs - 1);
    Step step;
#pragma unroll
    for (int i = 0; i < 2 * RowTiles; ++i) step.rows[i / 2][i % 2] = read_codes(own_.module, (row(i) * runs) + run);
    return step;
  }

  __device__ void fill_tables(const Codebook& codebook) {
    const BlockScales& scales = own_.module.scales;
    if (scales.quantised != nullptr) {
      memory_.tables.levels[threadIdx.x] = scales.levels[threadIdx.x];
      offset_ = *scales.offset;
    }
    const float* values = share_values(codebook);
    const uint32_t pair = round_to_pair<T>(values[threadIdx.x / 16], values[threadIdx.x % 16]);
#pragma unroll
    for (unsigned i = 0; i < kWarp / 4; ++i) {  // neighbours start in different banks
      memory_.tables.pairs[threadIdx.x][(threadIdx.x + i) % (kWarp / 4)] = {pair, pair, pair, pair};
    }
    __syncthreads();
  }

  __device__ void multiply(const Step& step, int first_column) {
    const int column = first_column + (place_in_quad() * kProjectionMultiple);
    uint32_t scales[RowTiles][2];
#pragma unroll
    for (int i = 0; i < 2 * RowTiles; ++i) scales[i / 2][i % 2] = scale_pair(step.rows[i / 2][i % 2]);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      Words<4> inputs[TokenTiles] = {};
#pragma unroll
      for (int tile = 0; tile < TokenTiles; ++tile) {
        if (token(tile) >= x_.rows || column >= columns()) continue;
        inputs[tile] = *reinterpret_cast<const Words<4>*>(row_of<T>(x_, token(tile)) + column + (word * kPack));
      }
#pragma unroll
      for (int i = 0; i < 2 * RowTiles; ++i) {
        const int rows = i / 2;
        const int byte = i % 2 * 2;
        const auto weights = [&](int half, int index) {
          return multiply_pairs<T>(look_up(step.rows[rows][half].codes[word], index), scales[rows][half]);
        };
        const Words<4> left = {weights(0, byte), weights(1, byte), weights(0, byte + 1), weights(1, byte + 1)};
#pragma unroll
        for (int tile = 0; tile < TokenTiles; ++tile) {
          add_mma<T>(sums_[rows][tile], left, inputs[tile][byte], inputs[tile][byte + 1]);
        }
      }
    }
  }

  // The adapter adds more terms to the same sums, 16 ranks at a time, and is rounded as in training.
  __device__ void add_adapter(const Matrix& u) {
    const LoraModule& lora = own_.module.lora;
    const auto ranks = static_cast<int>(lora.lora_rank);
    for (int first = static_cast<int>(threadIdx.x / kWarp) * 16; first < ranks; first += kProjectionWarps * 16) {
      const auto pair = [&](const auto* values, int half, float factor) {
        const int rank = first + (half * 8) + (place_in_quad() * 2);
        return round_to_pair<T>(rank < ranks ? factor * static_cast<float>(values[rank]) : 0,
                                rank + 1 < ranks ? factor * static_cast<float>(values[rank + 1]) : 0);
      };
#pragma unroll
      for (int rows = 0; rows < RowTiles; ++rows) {
        const float* upper = lora.b + (int64_t{row(2 * rows)} * ranks);
        const float* lower = lora.b + (int64_t{row((2 * rows) + 1)} * ranks);
        const Words<4> left = {pair(upper, 0, lora.scale), pair(lower, 0, lora.scale), pair(upper, 1, lora.scale),
                               pair(lower, 1, lora.scale)};
#pragma unroll
        for (int tile = 0; tile < TokenTiles; ++tile) {
          const T* down = row_of<T>(u, at_most(token(tile), u.rows - 1)) + lora.first_lora_rank;
          add_mma<T>(sums_[rows][tile], left, pair(down, 0, 1), pair(down, 1, 1));
        }
      }
    }
  }

  // Adds up the warps' sums, in a fixed order. The sums reuse the tables' shared memory.
  __device__ void write(const Matrix& residual, const Matrix& y) const {
#pragma unroll
    for (int tile = 0; tile < TokenTiles; ++tile) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 4 * RowTiles; ++i) {
        memory_.sums[threadIdx.x / kWarp][(place_in_quad() * 2) + (i % 2)][(i / 2 * 8) + quad()] =
            sums_[i / 4][tile][i % 4];
      }
      __syncthreads();
      for (int entry = static_cast<int>(threadIdx.x); entry < 8 * kRows; entry += kProjectionThreads) {
        const int64_t own_token = first_token(tile) + (entry / kRows);
        const int own_row = own_.first_row + (entry % kRows);
        if (own_token >= y.rows || own_row >= own_.module.outs) continue;
        const int out = own_.first_out + own_row;
        float sum = residual.data != nullptr ? static_cast<float>(row_of<T>(residual, own_token)[out]) : 0;
        for (const auto& of_warp : memory_.sums) sum += of_warp[entry / kRows][entry % kRows];
        row_of<T>(y, own_token)[out] = static_cast<T>(sum);
      }
    }
  }

 private:
  __device__ int columns() const { return static_cast<int>(x_.columns); }
  // The quad's row among the block's nth 8 rows. Rows past the end repeat the last, and are not stored.
  __device__ int row(int nth) const { return at_most(own_.first_row + (nth * 8) + quad(), own_.module.outs - 1); }
  __device__ static int64_t first_token(int tile) { return ((int64_t{blockIdx.y} * TokenTiles) + tile) * 8; }
  __device__ static int64_t token(int tile) { return first_token(tile) + quad(); }

  __device__ uint32_t look_up(uint32_t codes, int byte) const {
    const auto* copies = reinterpret_cast<const uint32_t*>(memory_.tables.pairs);
    return look_up_byte<kWarp>(copies + (threadIdx.x % kWarp), codes, byte);
  }

  // As in scale_of.
  __device__ uint32_t scale_pair(const CodeRun& run) const {
    const float scale = own_.module.scales.quantised == nullptr
                            ? run.absmax
                            : __fadd_rn(__fmul_rn(memory_.tables.levels[run.level], run.absmax), offset_);
    return round_to_pair<T>(scale, scale);
  }

  const Matrix& x_;
  OwnRows own_;
  ProjectionMemory<kRows>& memory_;
  float offset_ = 0;
  float sums_[RowTiles][TokenTiles][4] = {};
};

// A thread's codes are loaded an iteration ahead, and the first before the tables are filled.
template <typename T, int RowTiles, int TokenTiles>
__global__ void __launch_bounds__(kProjectionThreads, 4 / RowTiles)
    four_bit_projection_kernel(Matrix x, FourBitProjection projection, Matrix u, Matrix residual, Matrix y) {
  using Block = ProjectionBlock<T, RowTiles, TokenTiles>;
  constexpr int kStride = kProjectionWarps * kStepColumns;
  __shared__ ProjectionMemory<Block::kRows> memory;
  Block block(x, projection, memory);

  const int first = static_cast<int>(threadIdx.x / kWarp) * kStepColumns;
  const auto end = static_cast<int>(x.columns);
  typename Block::Step next = block.read(first);
  block.add_adapter(u);
  block.fill_tables(projection.codebook);
#pragma unroll 1
  for (int column = first; column < end; column += kStride) {
    const typename Block::Step step = next;
    if (column + kStride < end) next = block.read(column + kStride);
    block.multiply(step, column);
  }
  block.write(residual, y);
}

}  // namespace

// A block with more rows shares each read of x, but fewer blocks fill less of the GPU. 4,096 rows make at least 128.
void four_bit_projection(const Matrix& x, const FourBitProjection& projection, const Matrix& u, const Matrix& residual,
                         const Matrix& y, Stream stream) {
  const auto run = [&]<typename T, int RowTiles, int TokenTiles>() {
    Grid grid{0, ceil_div(x.rows, int64_t{TokenTiles} * 8)};
    for (int i = 0; i < projection.count; ++i) grid.x += ceil_div(projection.modules[i].outs, int64_t{RowTiles} * 16);
    launch<four_bit_projection_kernel<T, RowTiles, TokenTiles>>(grid, kProjectionThreads, stream, x, projection, u,
                                                                residual, y);
  };
  dispatch_16_bit(x.dtype, [&]<typename T>() {
    if (x.rows <= 8) return run.template operator()<T, 1, 1>();
    if (x.rows <= 32) return run.template operator()<T, 2, 2>();
    run.template operator()<T, 4, 4>();
  });
}

}  // namespace finetune::kernels
