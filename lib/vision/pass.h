#pragma once

#include <functional>

#include "ops/attention.h"
#include "ops/rowwise.h"
#include "picture/processor.h"

// One view's way through a tower, and the steps that all towers share. The residual stream is float32 in any
// precision, so it cannot overflow float16. Matmuls read the compute type.
namespace finetune::vision {

using at::Tensor;
using ops::RowRange;

struct Shape {
  int64_t width = 0;
  int64_t inner = 0;  // of the MLP
  int64_t depth = 0;
  int64_t heads = 0;
  int64_t head_size = 0;
  int64_t patch = 0;  // a patch's side, in pixels
  int64_t merge = 0;  // a token's side, in patches

  int64_t query_width() const { return heads * head_size; }
  int64_t patch_values() const { return 3 * patch * patch; }
  int64_t token_patches() const { return merge * merge; }
};

// Patches are listed token by token, so that joining or pooling a token's patches needs no copy.
struct PatchGrid {
  struct Place {
    int64_t row;
    int64_t column;
  };

  int64_t rows;
  int64_t columns;
  int64_t merge;

  int64_t count() const { return rows * columns; }
  Place place(int64_t patch) const;
};

struct Linear {
  Tensor weight;  // [out, in], in the compute type
  Tensor bias;    // float32; may be undefined

  int64_t width() const { return weight.size(0); }
  void apply(const Tensor& x, const Tensor& out) const;
  void add(const Tensor& x, const Tensor& sum) const;
};

struct LayerNorm {
  Tensor weight;  // float32
  Tensor bias;
  double eps = 0;

  void apply(const Tensor& x, const Tensor& out) const;  // from float32
};

// Calls `body` for blocks of the tensor's rows, for work by LibTorch's own ops. On a CPU, the blocks stay in the cache
// and go to the kernels' threads.
void by_blocks(const Tensor& tensor, const std::function<void(RowRange)>& body);

// In place. `approximation` is "tanh" or "none".
void gelu(const Tensor& x, const char* approximation);

// On the meta device nothing is computed, and the arena measures the pass.
class Pass {
 public:
  // A row of a table of positions, and its weight.
  using TableRow = std::pair<int64_t, float>;
  using Patch = PatchGrid::Place;

  // `view` is null in a dry run.
  Pass(const Shape& shape, PatchGrid grid, const ops::AttentionSetup& attention, at::ScalarType dtype,
       ops::Arena& arena, const Picture* view, const PixelScale& scale);

  const PatchGrid& grid() const { return grid_; }
  ops::Arena& arena() { return arena_; }
  Tensor take(int64_t rows, int64_t columns) { return arena_.take({rows, columns}, dtype_); }
  Tensor take_floats(int64_t rows, int64_t columns) { return arena_.take({rows, columns}, at::kFloat); }
  Tensor narrowed(const Tensor& x);  // a copy in the compute type

  // Calls body(patches) for runs of whole tokens, and frees what each call took from the arena.
  void for_chunks(const std::function<void(RowRange)>& body);
  RowRange tokens_of(RowRange patches) const;

  // The residual stream. The projection reads gain * pixel + offset, by row, column and channel.
  Tensor embed_patches(const Linear& projection, float gain = 1, float offset = 0);
  // Adds a row of the table to each patch.
  void add_positions(const Tensor& table, const std::function<TableRow(Patch)>& row_of, const Tensor& x);
  // RoPE's angles. The first half of a head's pairs follows one coordinate, and the second half the other.
  ops::Angles angles(double theta, int64_t Patch::*first, int64_t Patch::*second);
  // Those patches' attention to all patches: [patches, query width]. A row of qkv is [q, k, v].
  Tensor attend(const Tensor& qkv, RowRange patches, double scale);
  // The mean of each token's patches, in float32.
  Tensor pool(const Tensor& x);

  // A bound on what a pass allocates outside its arena.
  int64_t temporary_bytes() const;

 private:
  bool is_dry() const { return view_ == nullptr; }

  Shape shape_;
  PatchGrid grid_;
  ops::AttentionSetup attention_;
  at::ScalarType dtype_;
  ops::Arena& arena_;
  const Picture* view_;
  PixelScale scale_;
  int64_t chunk_;
};

}  // namespace finetune::vision
