#include "kernels/common/activation.cuh"
#include "kernels/common/lora_fragments.cuh"
#include "kernels/fused_glu.h"

// A block has a *panel*: a few hundred columns of a few hundred tokens, which it takes a strip at a time. A warp keeps
// one tile's columns throughout, so its parts of LoRA's factors, and its sums for their gradients, stay in registers.
//
// A panel holds only part of each sum: of a product's sum over the columns, and of a gradient's sum over the tokens. A
// second kernel adds the parts in a fixed order.
namespace finetune::kernels {
namespace {

using fused::Glu;
using fused::GluModule;

// In the backward pass a thread needs twice the registers, and each further panel of tokens adds partial gradients.
constexpr int panel_warps(bool backward) { return backward ? 8 : 16; }
constexpr int panel_tokens(bool backward) { return backward ? 512 : 256; }

// Where the panels' sums lie. A module has `ranks` places, whatever its own rank.
struct GluPartials {
  int64_t tokens;
  int64_t inner;
  int ranks;
  bool backward;

  constexpr int64_t across() const { return ceil_div(inner, int64_t{panel_warps(backward)} * 4 * kPack); }
  constexpr int64_t down() const { return ceil_div(tokens, panel_tokens(backward)); }
  // The modules that have a product are down alone, or in the backward pass gate and up.
  constexpr int products() const { return backward ? 2 : 1; }
  constexpr int64_t of_product(int64_t panel, int64_t token) const {
    return ((panel * tokens) + token) * products() * ranks;
  }
  constexpr int64_t of_gradient(int64_t panel, int module, int64_t column) const {
    return of_product(across(), 0) + (((((panel * Glu::kModules) + module) * inner) + column) * ranks);
  }
};

constexpr int padded_ranks(int64_t lora_rank) { return lora_rank <= kGroupRanks ? kGroupRanks : 2 * kGroupRanks; }

// `Groups` is the number of groups of 16 ranks that a module may have.
template <typename T, int Groups, bool Backward>
class Panel {
 public:
  static constexpr int kWarps = panel_warps(Backward);
  static constexpr int kRanks = Groups * kGroupRanks;
  static constexpr int kProducts = Backward ? 2 : 1;

  // What the warps share for one strip. Rows past the last token have zeros in `thin`, and so add to no gradient.
  struct Shared {
    alignas(16) T thin[Glu::kModules][kStripRows][kRanks + kPack];
    uint64_t row_keys[kStripRows];
    float row_scales[kStripRows];
    Floats<4> products[kWarps][kProducts * Groups][2][kWarp];  // by the row's half, and then by lane
  };

  __device__ Panel(const Glu& glu, Shared& shared)
      : glu_(glu),
        shared_(shared),
        partials_{glu.gate_up.rows, glu.gate_up.columns / 2, kRanks, Backward},
        tile_(StripTile::at(static_cast<int>((blockIdx.x * kWarps) + (threadIdx.x / kWarp)) * 4,
                            static_cast<int>(partials_.inner / kPack))) {
    for_groups([&](int module, int group) {
      const GluModule& own = glu.modules[module];
      const RankGroup ranks{own.first_lora_rank + (group * kGroupRanks), own.lora_rank - (group * kGroupRanks)};
      LoraFragments& fragments = factors_[module][group];
      if (own.factor.data == nullptr) return;
      fragments = module == Glu::kDown ? LoraFragments::read<T, Factor::A>(own.factor, ranks, tile_)
                                       : LoraFragments::read<T, Factor::B>(own.factor, ranks, tile_);
      if (Backward) fragments.transpose();
    });
  }

  __device__ const StripTile& tile() const { return tile_; }

  // Calls body(strip, read(strip)) for each strip, and then adds up the products that the body has left. All loads are
  // issued ahead of their strip, and under no condition: the compiler would wait for a load that may be pending.
  template <typename Read, typename Body>
  __device__ void sweep(Read read, Body body) {
    const auto first = static_cast<int>(blockIdx.y) * panel_tokens(Backward);
    const int end = at_most(first + panel_tokens(Backward), static_cast<int>(partials_.tokens));
    const auto strip_at = [&](int token) { return Strip<T>(token, end); };
    ByToken by_token = read_by_token(first);
    auto next = read(strip_at(first));
#pragma unroll 1
    for (int token = first; token < end; token += kStripRows) {
      share(by_token);
      const auto current = next;
      by_token = read_by_token(token + kStripRows);
      next = read(strip_at(token + kStripRows));
      __syncthreads();
      body(strip_at(token), current);
      __syncthreads();
      write_products(token);
    }
  }

  __device__ TwoRows<PackMask> masks() const {
    if (glu_.mask.probability == 0) return {};
    return {PackMask(glu_.mask, shared_.row_keys[quad()], tile_.column),
            PackMask(glu_.mask, shared_.row_keys[quad() + 8], tile_.column)};
  }

  __device__ bool is_unfinished(int module) const {
    return glu_.row_scales != nullptr || glu_.modules[module].factor.data != nullptr;
  }

  // Applies the row scales to a tile of the preceding matmul's result, and adds the module's term.
  __device__ TileValues finish(int module, const TileBits<T>& bits, const TwoRows<PackMask>& masks = {}) const {
    TileValues values = Strip<T>::floats(bits);
    if (!is_unfinished(module)) return values;
    for_elements([&](int half, int i) { values[half][i] *= shared_.row_scales[(half * 8) + quad()]; });
    TileTerm term = {};
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      const auto ranks = [&](int row) {
        return *reinterpret_cast<const Words<2>*>(
            &shared_.thin[module][row][(group * kGroupRanks) + (place_in_quad() * 4)]);
      };
      factors_[module][group].template add_term<T>(ranks(quad()), ranks(quad() + 8), term);
    }
    add_kept(term, masks, module == Glu::kDown ? glu_.mask.scale() : 1, values);
    return values;
  }

  // Leaves the tile's product with the module's factor for `sweep`. In the backward pass, only gate and up have one.
  __device__ void multiply(int module, const TileBits<T>& bits) const {
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      float sums[2][4] = {};
      factors_[module][group].add_product(bits, sums);
      auto& halves = shared_.products[threadIdx.x / kWarp][(module % kProducts * Groups) + group];
      halves[0][threadIdx.x % kWarp] = {sums[0][0], sums[0][1], sums[1][0], sums[1][1]};
      halves[1][threadIdx.x % kWarp] = {sums[0][2], sums[0][3], sums[1][2], sums[1][3]};
    }
  }

  // Adds tile' thin. Transposed, pairs j and j + 1 of the tile's packs make a left operand of 16 columns by 16 tokens.
  __device__ void add_gradient(int module, const TileBits<T>& bits) {
    const auto lane = static_cast<int>(threadIdx.x % kWarp);
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      const Words<4> left = {transposed(bits[0].words[j]), transposed(bits[0].words[j + 1]),
                             transposed(bits[1].words[j]), transposed(bits[1].words[j + 1])};
#pragma unroll
      for (int group = 0; group < Groups; ++group) {
        const Words<4> right =
            load_matrices<true>(&shared_.thin[module][lane % 16][(group * kGroupRanks) + (lane / 16 * 8)]);
        add_mma<T>(gradients_[module][group][j], left, right[0], right[1]);
        add_mma<T>(gradients_[module][group][j + 1], left, right[2], right[3]);
      }
    }
  }

  __device__ void write_gradients() const {
    const int first_column = tile_.first + (quad() / 2 * kPack) + (quad() % 2);
    if (first_column >= tile_.end || !tile_.has_any) return;
    for_groups([&](int module, int group) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int pair = i / 2;
        const int rank = (group * kGroupRanks) + (i % 2 * 8) + (place_in_quad() * 2);
        const float(&sums)[4] = gradients_[module][group][(pair / 2 * 2) + (i % 2)];
        store(glu_.partials + partials_.of_gradient(blockIdx.y, module, first_column + (2 * pair)) + rank,
              Floats<2>{sums[pair % 2 * 2], sums[(pair % 2 * 2) + 1]});
      }
    });
  }

 private:
  // A thread's share of what a strip's tokens have besides their rows: four ranks of each thin matrix, and the scalars.
  struct ByToken {
    Words<2> ranks[Glu::kModules];
    int64_t key;
    float scale;
  };
  static_assert(kStripRows * kRanks / 4 <= kWarps * kWarp);
  __device__ static int shared_row() { return static_cast<int>(threadIdx.x % kStripRows); }
  __device__ static int shared_rank() { return static_cast<int>(threadIdx.x / kStripRows) * 4; }

  __device__ ByToken read_by_token(int first_token) const {
    const uint32_t token = first_token + shared_row();
    const bool exists = token < static_cast<uint32_t>(partials_.tokens);
    ByToken read = {.scale = 1};
    if (shared_rank() >= kRanks) return read;
#pragma unroll
    for (int module = 0; module < Glu::kModules; ++module) {
      const GluModule& own = glu_.modules[module];
      if (exists && own.thin.data != nullptr && shared_rank() < own.lora_rank)
        read.ranks[module] =
            *reinterpret_cast<const Words<2>*>(row_of<T>(own.thin, 0) + (own.first_lora_rank + shared_rank()) +
                                               (uint64_t{token} * static_cast<uint32_t>(own.thin.stride)));
    }
    if (exists && glu_.mask.probability > 0) read.key = glu_.mask.token_keys[token];
    if (exists && glu_.row_scales != nullptr) read.scale = glu_.row_scales[token];
    return read;
  }

  __device__ void share(const ByToken& read) const {
    if (shared_rank() >= kRanks) return;
#pragma unroll
    for (int module = 0; module < Glu::kModules; ++module)
      *reinterpret_cast<Words<2>*>(&shared_.thin[module][shared_row()][shared_rank()]) = read.ranks[module];
    if (shared_rank() > 0) return;
    shared_.row_keys[shared_row()] = hash_combine(glu_.mask.seed, read.key);
    shared_.row_scales[shared_row()] = read.scale;
  }

  // Adds up the warps' products, in a fixed order. The last warps do so, since the first have more to share.
  __device__ void write_products(int first_token) const {
    const auto nth = static_cast<int>(kWarps - 1 - (threadIdx.x / kWarp));
    const int token = first_token + (nth % 2 * 8) + quad();
    if (nth >= 2 * kProducts * Groups || token >= partials_.tokens) return;
    Floats<4> sums = {};
#pragma unroll
    for (const auto& of_warp : shared_.products) {
      const Floats<4> part = of_warp[nth / 2][nth % 2][threadIdx.x % kWarp];
      for (int i = 0; i < 4; ++i) sums[i] += part[i];
    }
    store(glu_.partials + partials_.of_product(blockIdx.x, token) + (nth / 2 * kGroupRanks) + (place_in_quad() * 4),
          sums);
  }

  template <typename Body>
  __device__ static void for_groups(Body body) {
#pragma unroll
    for (int i = 0; i < Glu::kModules * Groups; ++i) body(i / Groups, i % Groups);
  }

  const Glu& glu_;
  Shared& shared_;
  GluPartials partials_;
  StripTile tile_;
  LoraFragments factors_[Glu::kModules][Groups] = {};
  float gradients_[Glu::kModules][Groups][4][4] = {};  // by two pairs of columns and by 8 ranks, and then as in add_mma
};

template <typename T, int Groups>
__global__ void __launch_bounds__(panel_warps(false) * kWarp, 1) fused_glu_kernel(Glu glu, Matrix out) {
  __shared__ typename Panel<T, Groups, false>::Shared shared;
  Panel<T, Groups, false> panel(glu, shared);
  const StripTile& tile = panel.tile();
  const auto inner = static_cast<int>(out.columns);
  const auto read = [&](const Strip<T>& strip) {
    return Reads<T, 2>{strip.read_last(glu.gate_up, tile.column), strip.read_last(glu.gate_up, inner + tile.column)};
  };
  panel.sweep(read, [&](const Strip<T>& strip, Reads<T, 2> bits) {
#pragma unroll
    for (const int module : {Glu::kGate, Glu::kUp}) {
      if (!panel.is_unfinished(module)) continue;
      bits[module] = strip.round(tile, panel.finish(module, bits[module]));
      strip.write(glu.gate_up, tile.shifted(module * inner), bits[module]);
    }
    const TileValues gate = strip.floats(bits[Glu::kGate]);
    TileValues values = strip.floats(bits[Glu::kUp]);
    for_elements([&](int half, int i) { values[half][i] *= activate(glu.activation, gate[half][i]).value; });
    const TileBits<T> rounded = strip.round(tile, values);
    strip.write(out, tile, rounded);
    panel.multiply(Glu::kDown, drop(panel.masks(), rounded));
  });
}

template <typename T, int Groups>
__global__ void __launch_bounds__(panel_warps(true) * kWarp, 1)
    fused_glu_backward_kernel(Glu glu, Matrix dy, Matrix d_gate_up) {
  __shared__ typename Panel<T, Groups, true>::Shared shared;
  Panel<T, Groups, true> panel(glu, shared);
  const StripTile& tile = panel.tile();
  const auto inner = static_cast<int>(dy.columns);
  const auto read = [&](const Strip<T>& strip) {
    return Reads<T, 3>{strip.read_last(glu.gate_up, tile.column), strip.read_last(glu.gate_up, inner + tile.column),
                       strip.read_last(dy, tile.column)};
  };
  panel.sweep(read, [&](const Strip<T>& strip, const Reads<T, 3>& bits) {
    const TwoRows<PackMask> masks = panel.masks();
    // Each result reuses the registers of an input.
    TileValues d_up = panel.finish(Glu::kDown, bits[Glu::kDown], masks);
    TileValues d_gate = strip.floats(bits[Glu::kGate]);
    TileValues result = strip.floats(bits[Glu::kUp]);
    for_elements([&](int half, int i) {
      const float gradient = d_up[half][i];
      const float up = result[half][i];
      const Activated activated = activate(glu.activation, d_gate[half][i]);
      d_gate[half][i] = gradient * up * activated.slope;
      d_up[half][i] = gradient * activated.value;
      result[half][i] = up * activated.value;
    });
    const Reads<T, 3> rounded = {strip.round(tile, d_gate), strip.round(tile, d_up),
                                 drop(masks, strip.round(tile, result))};
#pragma unroll
    for (const int module : {Glu::kGate, Glu::kUp}) {
      strip.write(d_gate_up, tile.shifted(module * inner), rounded[module]);
      panel.multiply(module, rounded[module]);
    }
#pragma unroll
    for (int module = 0; module < Glu::kModules; ++module) panel.add_gradient(module, rounded[module]);
  });
  panel.write_gradients();
}

__device__ Floats<4> add_panels(const float* first, int64_t panels, int64_t stride, Floats<4> sums) {
#pragma unroll 8
  for (int64_t panel = 0; panel < panels; ++panel) {
    const Floats<4> part = load<4>(first + (panel * stride));
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  }
  return sums;
}

// A thread has four ranks of a token. One module may serve as both gate and up.
template <typename T>
__device__ void finish_product(const Glu& glu, const GluPartials& partials, int64_t index) {
  const int64_t token = index / glu.product.columns;
  const auto column = static_cast<int>(index % glu.product.columns);
  if (token >= partials.tokens) return;
  Floats<4> sums = {};
#pragma unroll
  for (int module = 0; module < Glu::kModules; ++module) {
    const int rank = column - glu.modules[module].first_lora_rank;
    if ((module != Glu::kDown) != partials.backward || rank < 0 || rank >= glu.modules[module].lora_rank) continue;
    const float* first = glu.partials + partials.of_product(0, token) + (module % 2 * partials.ranks) + rank;
    sums = add_panels(first, partials.across(), partials.of_product(1, 0), sums);
  }
  for (int i = 0; i < 4; ++i) sums[i] *= partials.backward ? 1 : glu.mask.scale();
  store(row_of<T>(glu.product, token) + column, sums);
}

// A thread has four ranks of a column.
__device__ void finish_gradient(const Glu& glu, int module, const GluPartials& partials, int64_t index) {
  const GluModule& own = glu.modules[module];
  const int64_t column = index / partials.ranks;
  const auto rank = static_cast<int>(index % partials.ranks);
  if (own.gradient == nullptr || column >= partials.inner || rank >= own.lora_rank) return;
  const int64_t first = partials.of_gradient(0, module, column);
  const Floats<4> sums =
      add_panels(glu.partials + first + rank, partials.down(), partials.of_gradient(1, module, column) - first, {});
  for (int i = 0; i < 4; ++i) {
    const bool is_a = module == Glu::kDown;
    const int64_t place = is_a ? ((rank + i) * partials.inner) + column : (column * own.lora_rank) + rank + i;
    own.gradient[place] += sums[i] * own.scale * (is_a ? glu.mask.scale() : 1);
  }
}

// blockIdx.y is 0 for the product, and then counts the modules' gradients.
template <typename T>
__global__ void add_glu_partials_kernel(Glu glu, GluPartials partials) {
  const int64_t index = 4 * ((int64_t{blockIdx.x} * blockDim.x) + threadIdx.x);
  if (blockIdx.y == 0 && glu.product.data != nullptr) finish_product<T>(glu, partials, index);
#pragma unroll
  for (int module = 0; module < Glu::kModules; ++module) {
    if (static_cast<int>(blockIdx.y) == 1 + module) finish_gradient(glu, module, partials, index);
  }
}

// Calls run<T, Groups>(grid), and then adds up what the panels have left.
template <typename Run>
void launch_on_panels(const Glu& glu, bool backward, Stream stream, Run run) {
  constexpr int kThreads = 128;
  const int lora_rank = std::ranges::max(glu.modules, {}, &GluModule::lora_rank).lora_rank;
  const GluPartials partials{glu.gate_up.rows, glu.gate_up.columns / 2, padded_ranks(lora_rank), backward};
  const Grid grid{partials.across(), partials.down()};
  const int64_t sums = std::max(glu.product.rows * glu.product.columns, backward ? partials.inner * partials.ranks : 0);
  dispatch_16_bit(glu.gate_up.dtype, [&]<typename T>() {
    partials.ranks == kGroupRanks ? run.template operator()<T, 1>(grid) : run.template operator()<T, 2>(grid);
    launch<add_glu_partials_kernel<T>>({ceil_div(sums / 4, kThreads), backward ? 1 + Glu::kModules : 1}, kThreads,
                                       stream, glu, partials);
  });
}

}  // namespace

int64_t fused::count_glu_partials(int64_t tokens, int64_t inner, int64_t lora_rank, bool backward) {
  const GluPartials partials{tokens, inner, padded_ranks(lora_rank), backward};
  return partials.of_gradient(backward ? partials.down() : 0, 0, 0);
}

void fused::glu(const Glu& glu, const Matrix& out, Stream stream) {
  launch_on_panels(glu, /*backward=*/false, stream, [&]<typename T, int Groups>(Grid grid) {
    launch<fused_glu_kernel<T, Groups>>(grid, panel_warps(false) * kWarp, stream, glu, out);
  });
}

void fused::glu_backward(const Glu& glu, const Matrix& dy, const Matrix& d_gate_up, Stream stream) {
  launch_on_panels(glu, /*backward=*/true, stream, [&]<typename T, int Groups>(Grid grid) {
    launch<fused_glu_backward_kernel<T, Groups>>(grid, panel_warps(true) * kWarp, stream, glu, dy, d_gate_up);
  });
}

}  // namespace finetune::kernels
