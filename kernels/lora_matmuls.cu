#include "kernels/common/dropout.cuh"
#include "kernels/common/tile.cuh"
#include "kernels/lora_matmuls.h"

namespace finetune::kernels {
namespace {

constexpr int kSliceTiles = 4;  // a block sums up to this many tiles of one module's ranks: a slice

constexpr int kDownWarps = 4;
constexpr int kGradientWarps = 8;
constexpr int kGradientColumns = kGradientWarps * kTile;
constexpr int kGradientBlocks = 1024;  // enough to fill the largest GPU
constexpr int kMostTokenSplits = 32;
constexpr int kSumWarps = 4;
constexpr int kSumSide = kSumWarps * kTile;  // a block has this many tokens and this many columns
constexpr int kSumRanks = 32;                // the ranks that a block stages at once

// How many terms of its sum a block stages at once: one cache line.
template <typename T>
constexpr int kDepth = 128 / sizeof(T);

struct Slice {
  DropoutMask mask;
  int first_lora_rank;
  int lora_ranks;
  int first_tile;  // counted over all slices
};

constexpr int tiles_of(int lora_ranks) { return (lora_ranks + kTile - 1) / kTile; }
constexpr int slices_of(int lora_ranks) { return (tiles_of(lora_ranks) + kSliceTiles - 1) / kSliceTiles; }

int total(const MaskedModules& lora, int (*of)(int)) {
  int sum = 0;
  for (int i = 0; i < lora.count; ++i) sum += of(lora.modules[i].lora_rank);
  return sum;
}

// These two functions index by constants. A variable index would copy the kernel's arguments to local memory.
__device__ MaskedModules::Module module_at(const MaskedModules& lora, int index) {
  static_assert(LoraModules::kMost == 4);
  MaskedModules::Module module = lora.modules[0];
  if (index == 1) module = lora.modules[1];
  if (index == 2) module = lora.modules[2];
  if (index == 3) module = lora.modules[3];
  return module;
}

__device__ Slice slice_at(const MaskedModules& lora, int index) {
  Slice found{};
  int first_tile = 0;
#pragma unroll
  for (const MaskedModules::Module& module : lora.modules) {
    const int skipped = index * kSliceTiles * kTile;
    if (index >= 0 && skipped < module.lora_rank) {
      const int lora_ranks = at_most(module.lora_rank - skipped, kSliceTiles * kTile);
      found = {module.mask, module.first_lora_rank + skipped, lora_ranks, first_tile + (index * kSliceTiles)};
    }
    index -= slices_of(module.lora_rank);
    first_tile += tiles_of(module.lora_rank);
  }
  return found;
}

// The matrix cut off at the given row or column, so that staging reads zeros beyond the cut.
__device__ Matrix rows_before(Matrix matrix, int64_t end) {
  matrix.rows = end;
  return matrix;
}
__device__ Matrix columns_before(Matrix matrix, int64_t end) {
  matrix.columns = end;
  return matrix;
}

// A block has 16 tokens and one slice. Its warps take the channels in turn, and their sums are added at the end.
// The slices of the same tokens are neighbouring blocks, so all but the first find x in the L2 cache.
template <typename T>
__global__ void __launch_bounds__(kDownWarps* kWarp, 4)
    dropped_down_kernel(Matrix x, Matrix a, MaskedModules lora, int slices, Matrix u) {
  using Part = Staged<T, kTile, kDepth<T>>;
  using Sums = Staged<float, kTile, kTile>;
  __shared__ Part x_parts[kDownWarps];
  __shared__ Part a_parts[kDownWarps];
  __shared__ Sums of_warp[kDownWarps];
  __shared__ uint64_t row_keys[kTile];
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const Slice slice = slice_at(lora, static_cast<int>(blockIdx.x % slices));
  const int64_t first_token = static_cast<int64_t>(blockIdx.x / slices) * kTile;
  const Matrix own_a = rows_before(a, slice.first_lora_rank + slice.lora_ranks);

  typename Part::template Share<kWarp> x_share;
  typename Part::template Share<kWarp> a_share;  // of the first tile of ranks
  const auto read = [&](int channel) {
    x_share.read(x, first_token, channel);
    a_share.read(own_a, slice.first_lora_rank, channel);
  };
  read(warp * kDepth<T>);
  if (threadIdx.x < kTile) row_keys[threadIdx.x] = slice.mask.row_key(at_most(first_token + threadIdx.x, x.rows - 1));
  __syncthreads();

  Tile<T> sums[kSliceTiles];
  for (int channel = warp * kDepth<T>; channel < x.columns; channel += kDownWarps * kDepth<T>) {
    a_share.write(a_parts[warp]);
    x_share.write(x_parts[warp], [&](PackBits<T>& pack, int row, int column) {
      pack = PackMask(slice.mask, row_keys[row], channel + column).drop(pack);
    });
    read(channel + (kDownWarps * kDepth<T>));
#pragma unroll
    for (int tile = 0; tile < kSliceTiles; ++tile) {
      if (tile >= tiles_of(slice.lora_ranks)) break;
      if (tile > 0) a_parts[warp].template fill<kWarp>(own_a, slice.first_lora_rank + (tile * kTile), channel);
      __syncwarp();
      for (int k = 0; k < kDepth<T>; k += kTile) {
        sums[tile].template add_product<false, true>(x_parts[warp].at(0, k), Part::kStride, a_parts[warp].at(0, k),
                                                     Part::kStride);
      }
      __syncwarp();
    }
  }

#pragma unroll
  for (int tile = 0; tile < kSliceTiles; ++tile) {
    if (tile >= tiles_of(slice.lora_ranks)) break;
    sums[tile].store(of_warp[warp].values, Sums::kStride);
    __syncthreads();
    for (int entry = static_cast<int>(threadIdx.x); entry < kTile * kTile; entry += kDownWarps * kWarp) {
      const int64_t token = first_token + (entry / kTile);
      const int lora_rank = (tile * kTile) + (entry % kTile);
      if (token >= u.rows || lora_rank >= slice.lora_ranks) continue;
      float sum = 0;
      for (Sums& part : of_warp) sum += *part.at(entry / kTile, entry % kTile);
      row_of<T>(u, token)[slice.first_lora_rank + lora_rank] = static_cast<T>(sum * slice.mask.scale());
    }
    __syncthreads();
  }
}

// float32 [splits, tiles * 16, columns]: both sides are padded, so that warps store whole tiles.
struct Partials {
  float* data;
  int splits;
  int tiles;
  int columns;

  constexpr int64_t offset(int split, int row) const { return ((int64_t{split} * tiles * kTile) + row) * columns; }
};

Partials lay_out_partials(const MaskedModules& lora, int64_t in) {
  const int64_t across = ceil_div(in, kGradientColumns);
  const int64_t splits =
      std::min<int64_t>(ceil_div(kGradientBlocks, across * total(lora, slices_of)), kMostTokenSplits);
  return {nullptr, static_cast<int>(splits), total(lora, tiles_of), static_cast<int>(across * kGradientColumns)};
}

// A block has 128 channels, 16 for each warp, of one slice; and every `splits`-th run of tokens. A run is loaded while
// the previous run is multiplied. With one tile of ranks, more blocks fit on a multiprocessor.
template <typename T, int Tiles>
__global__ void __launch_bounds__(kGradientWarps* kWarp, Tiles == 1 ? 4 : 2)
    a_gradient_kernel(Matrix du, Matrix x, MaskedModules lora, int slices, Partials partials) {
  constexpr int kThreads = kGradientWarps * kWarp;
  using XPart = Staged<T, kDepth<T>, kGradientColumns>;
  using DuPart = Staged<T, kDepth<T>, Tiles * kTile>;
  __shared__ XPart x_part;
  __shared__ DuPart du_part;
  __shared__ uint64_t row_keys[kDepth<T>];
  const int own_channel = static_cast<int>(threadIdx.x / kWarp * kTile);
  const Slice slice = slice_at(lora, static_cast<int>(blockIdx.x % slices));
  const int64_t first_channel = static_cast<int64_t>(blockIdx.x / slices) * kGradientColumns;
  const Matrix own_du = columns_before(du, slice.first_lora_rank + slice.lora_ranks);
  const int tiles = tiles_of(slice.lora_ranks);

  typename XPart::template Share<kThreads> x_share;
  typename DuPart::template Share<kThreads> du_share;
  int64_t token_key = 0;
  const auto read = [&](int64_t token) {
    if (threadIdx.x < kDepth<T> && token + threadIdx.x < x.rows) token_key = slice.mask.token_keys[token + threadIdx.x];
    du_share.read(own_du, token, slice.first_lora_rank);
    x_share.read(x, token, first_channel);
  };
  Tile<T> sums[Tiles];
  read(blockIdx.y * kDepth<T>);
  for (int64_t token = blockIdx.y * kDepth<T>; token < x.rows; token += gridDim.y * kDepth<T>) {
    if (threadIdx.x < kDepth<T>) row_keys[threadIdx.x] = hash_combine(slice.mask.seed, token_key);
    __syncthreads();
    du_share.write(du_part);
    x_share.write(x_part, [&](PackBits<T>& pack, int row, int column) {
      pack = PackMask(slice.mask, row_keys[row], first_channel + column).drop(pack);
    });
    read(token + (gridDim.y * kDepth<T>));
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      for (int k = 0; tile < tiles && k < kDepth<T>; k += kTile) {
        sums[tile].template add_product<true, false>(du_part.at(k, tile * kTile), DuPart::kStride,
                                                     x_part.at(k, own_channel), XPart::kStride);
      }
    }
  }
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    if (tile >= tiles) break;
    float* row = partials.data + partials.offset(static_cast<int>(blockIdx.y), (slice.first_tile + tile) * kTile);
    sums[tile].store(row + first_channel + own_channel, partials.columns);
  }
}

// One thread per element. blockIdx.y counts the ranks of every slice.
__global__ void add_partials_kernel(MaskedModules lora, Partials partials, Matrix da) {
  const Slice slice = slice_at(lora, static_cast<int>(blockIdx.y / (kSliceTiles * kTile)));
  const int lora_rank = static_cast<int>(blockIdx.y % (kSliceTiles * kTile));
  const unsigned channel = (blockIdx.x * blockDim.x) + threadIdx.x;
  if (lora_rank >= slice.lora_ranks || channel >= da.columns) return;
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < partials.splits; ++split) {
    sum += partials.data[partials.offset(split, (slice.first_tile * kTile) + lora_rank) + channel];
  }
  row_of<float>(da, slice.first_lora_rank + lora_rank)[channel] += sum * slice.mask.scale();
}

// Writes left right, over one module's ranks, for the block's tokens and columns. A warp has 16 of the tokens.
template <typename T, bool TransposeRight>
__device__ void multiply_ranks(const Matrix& left, const Matrix& right, int first_lora_rank, int end_rank,
                               Staged<float, kSumSide, kSumSide>& product) {
  constexpr int kThreads = kSumWarps * kWarp;
  using LeftPart = Staged<T, kSumSide, kSumRanks>;
  using RightPart = std::conditional_t<TransposeRight, LeftPart, Staged<T, kSumRanks, kSumSide>>;
  __shared__ LeftPart left_part;
  __shared__ RightPart right_part;
  const int own_token = static_cast<int>(threadIdx.x / kWarp * kTile);
  const int64_t first_column = blockIdx.x * kSumSide;

  Tile<T> sums[kSumWarps];
  for (int lora_rank = first_lora_rank; lora_rank < end_rank; lora_rank += kSumRanks) {
    __syncthreads();  // other threads may still be reading the parts or the product
    left_part.template fill<kThreads>(columns_before(left, end_rank), blockIdx.y * kSumSide, lora_rank);
    if constexpr (TransposeRight) {
      right_part.template fill<kThreads>(columns_before(right, end_rank), first_column, lora_rank);
    } else {
      right_part.template fill<kThreads>(rows_before(right, end_rank), lora_rank, first_column);
    }
    __syncthreads();
    for (int k = 0; k < kSumRanks && lora_rank + k < end_rank; k += kTile) {
#pragma unroll
      for (int tile = 0; tile < kSumWarps; ++tile) {
        const T* columns = TransposeRight ? right_part.at(tile * kTile, k) : right_part.at(k, tile * kTile);
        sums[tile].template add_product<false, TransposeRight>(left_part.at(own_token, k), LeftPart::kStride, columns,
                                                               RightPart::kStride);
      }
    }
  }
#pragma unroll
  for (int tile = 0; tile < kSumWarps; ++tile)
    sums[tile].store(product.at(own_token, tile * kTile), Staged<float, kSumSide, kSumSide>::kStride);
  __syncthreads();
}

// `base` and `y` are the same matrix, which is read once and written once. A thread keeps four packs in float32.
template <typename T, bool TransposeRight>
__global__ void __launch_bounds__(kSumWarps* kWarp, 3)
    add_lora_kernel(Matrix base, const float* row_scales, Matrix left, Matrix right, MaskedModules lora,
                    Matrix residual, Matrix y) {
  constexpr int kAcross = kSumSide / kPack;
  constexpr int kPacks = kSumSide * kAcross / (kSumWarps * kWarp);
  __shared__ Staged<float, kSumSide, kSumSide> product;
  const auto own_row = [](int pack) { return (pack * kSumSide / kPacks) + static_cast<int>(threadIdx.x / kAcross); };
  const auto token_of = [&](int pack) { return int64_t{blockIdx.y * kSumSide} + own_row(pack); };
  const int own_column = static_cast<int>(threadIdx.x % kAcross * kPack);
  const unsigned column = (blockIdx.x * kSumSide) + own_column;

  PackBits<T> bases[kPacks];
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) bases[pack] = read_pack<T>(base, token_of(pack), column);

  Floats<kPack> sums[kPacks] = {};
#pragma unroll 1
  for (int index = 0; index < lora.count; ++index) {
    const MaskedModules::Module module = module_at(lora, index);
    const DropoutMask& mask = module.mask;
    multiply_ranks<T, TransposeRight>(left, right, module.first_lora_rank, module.first_lora_rank + module.lora_rank,
                                      product);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const bool masked = mask.probability > 0 && token_of(pack) < y.rows;
      const PackMask kept = masked ? PackMask(mask, mask.row_key(token_of(pack)), column) : PackMask();
      const Floats<kPack> term = load<kPack>(product.at(own_row(pack), own_column));
      for (int i = 0; i < kPack; ++i) sums[pack][i] += kept.keeps(i) ? term[i] * mask.scale() : 0;
    }
  }

#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    const float scale = row_scales != nullptr && token_of(pack) < y.rows ? row_scales[token_of(pack)] : 1;
    const Floats<kPack> values = bases[pack].floats();
    const Floats<kPack> added = read_pack<T>(residual, token_of(pack), column).floats();  // zeros if absent
    for (int i = 0; i < kPack; ++i) sums[pack][i] += (values[i] * scale) + added[i];
    write_pack<T>(y, token_of(pack), column, sums[pack]);
  }
}

template <typename T, int Tiles>
void launch_a_gradient(const Matrix& du, const Matrix& x, const MaskedModules& lora, int slices, const Partials& sums,
                       Stream stream) {
  launch<a_gradient_kernel<T, Tiles>>({sums.columns / kGradientColumns * slices, sums.splits}, kGradientWarps * kWarp,
                                      stream, du, x, lora, slices, sums);
}

}  // namespace

void dropped_down(const Matrix& x, const Matrix& a, const MaskedModules& lora, const Matrix& u, Stream stream) {
  const int slices = total(lora, slices_of);
  dispatch(x.dtype, [&]<typename T>() {
    launch<dropped_down_kernel<T>>({ceil_div(x.rows, kTile) * slices}, kDownWarps * kWarp, stream, x, a, lora, slices,
                                   u);
  });
}

int64_t count_a_gradient_partials(const MaskedModules& lora, int64_t in) {
  const Partials partials = lay_out_partials(lora, in);
  return partials.offset(partials.splits, 0);
}

void add_a_gradient(const Matrix& du, const Matrix& x, const MaskedModules& lora, float* partials, const Matrix& da,
                    Stream stream) {
  constexpr int kThreads = 256;
  const int slices = total(lora, slices_of);
  Partials sums = lay_out_partials(lora, x.columns);
  sums.data = partials;
  dispatch(x.dtype, [&]<typename T>() {
    sums.splits = static_cast<int>(std::min<int64_t>(sums.splits, ceil_div(x.rows, kDepth<T>)));
    const auto run = sums.tiles == slices ? launch_a_gradient<T, 1> : launch_a_gradient<T, kSliceTiles>;
    run(du, x, lora, slices, sums, stream);
  });
  launch<add_partials_kernel>({ceil_div(da.columns, kThreads), slices * kSliceTiles * kTile},
                              threads_for(da.columns, kThreads), stream, lora, sums, da);
}

void add_lora(const LoraSum& sum, const Matrix& y, Stream stream) {
  const auto run = [&]<typename T, bool TransposeRight>() {
    launch<add_lora_kernel<T, TransposeRight>>({ceil_div(y.columns, kSumSide), ceil_div(y.rows, kSumSide)},
                                               kSumWarps * kWarp, stream, y, sum.row_scales, sum.left, sum.right,
                                               sum.lora, sum.residual, y);
  };
  dispatch(y.dtype, [&]<typename T>() {
    if (sum.transpose_right) {
      run.template operator()<T, true>();
    } else {
      run.template operator()<T, false>();
    }
  });
}

}  // namespace finetune::kernels
