#include "vision/pass.h"

#include <ATen/Parallel.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/mean.h>

#include "ops/matmul.h"

namespace finetune::vision {
namespace {

constexpr int64_t kCpuChunk = 1024;
constexpr int64_t kGpuChunk = 4096;
constexpr int64_t kCpuBlockElements = 32 << 10;

}  // namespace

PatchGrid::Place PatchGrid::place(int64_t patch) const {
  const int64_t token = patch / (merge * merge);
  const int64_t across = columns / merge;
  return {(token / across * merge) + (patch / merge % merge), (token % across * merge) + (patch % merge)};
}

void by_blocks(const Tensor& tensor, const std::function<void(RowRange)>& body) {
  const int64_t rows = tensor.size(0);
  if (tensor.is_meta()) return;
  if (!tensor.is_cpu()) return body({0, rows});
  const int64_t block = ops::ceil_div(kCpuBlockElements, tensor.size(1));
  simd::parallel(ops::ceil_div(rows, block), [&](int64_t task) {
    at::internal::lazy_init_num_threads();  // or a new thread would start OpenMP's own
    body({task * block, std::min(block, rows - (task * block))});
  });
}

void Linear::apply(const Tensor& x, const Tensor& out) const {
  if (bias.defined()) by_blocks(out, [&](RowRange rows) { rows(out).copy_(bias); });
  ops::matmul(x, weight.t(), out, bias.defined() ? out : Tensor());
}

void Linear::add(const Tensor& x, const Tensor& sum) const {
  if (bias.defined()) by_blocks(sum, [&](RowRange rows) { rows(sum).add_(bias); });
  ops::matmul(x, weight.t(), sum, sum);
}

void LayerNorm::apply(const Tensor& x, const Tensor& out) const {
  by_blocks(out, [&](RowRange rows) { rows(out).copy_(at::layer_norm(rows(x), {x.size(1)}, weight, bias, eps)); });
}

void gelu(const Tensor& x, const char* approximation) {
  by_blocks(x, [&](RowRange rows) {
    Tensor block = rows(x);
    at::gelu_(block, approximation);
  });
}

Pass::Pass(const Shape& shape, PatchGrid grid, const ops::AttentionSetup& attention, at::ScalarType dtype,
           ops::Arena& arena, const Picture* view, const PixelScale& scale)
    : shape_(shape),
      grid_(grid),
      attention_(attention),
      dtype_(dtype),
      arena_(arena),
      view_(view),
      scale_(scale),
      chunk_(std::min(grid.count(),
                      ops::round_up(attention.device == at::kCUDA ? kGpuChunk : kCpuChunk, shape.token_patches()))) {}

Tensor Pass::narrowed(const Tensor& x) {
  Tensor copy = take(x.size(0), x.size(1));
  ops::copy(x, copy);
  return copy;
}

void Pass::for_chunks(const std::function<void(RowRange)>& body) {
  ops::for_chunks(grid_.count(), chunk_, [&](RowRange patches) {
    const ops::Arena::Scope scope(arena_);
    if (!is_dry() || patches.first == 0) body(patches);  // the first chunk is the largest
  });
}

RowRange Pass::tokens_of(RowRange patches) const {
  return {patches.first / shape_.token_patches(), patches.count / shape_.token_patches()};
}

Tensor Pass::embed_patches(const Linear& projection, float gain, float offset) {
  Tensor x = take_floats(grid_.count(), shape_.width);
  for_chunks([&](RowRange patches) {
    const Tensor pixels = take(patches.count, shape_.patch_values());
    if (is_dry()) return;
    const Tensor staged = at::empty(pixels.sizes(), at::kFloat);
    auto* to = staged.data_ptr<float>();
    const int64_t side = shape_.patch;
    for (int64_t patch = patches.first; patch < patches.end(); ++patch) {
      const auto [row, column] = grid_.place(patch);
      for (int64_t y = row * side; y < (row + 1) * side; ++y) {
        const uint8_t* from = &view_->rgb[3 * ((y * view_->size.width) + (column * side))];
        for (int64_t i = 0; i < 3 * side; ++i)
          *to++ = (gain * ((static_cast<float>(from[i]) * scale_.scale[i % 3]) + scale_.shift[i % 3])) + offset;
      }
    }
    projection.apply(pixels.copy_(staged), patches(x));
  });
  return x;
}

void Pass::add_positions(const Tensor& table, const std::function<TableRow(Patch)>& row_of, const Tensor& x) {
  if (is_dry()) return;
  for_chunks([&](RowRange patches) {
    const Tensor rows = at::empty({patches.count}, at::kLong);
    const Tensor weights = at::empty({patches.count, 1}, at::kFloat);
    for (int64_t i = 0; i < patches.count; ++i)
      std::tie(rows.data_ptr<int64_t>()[i], weights.data_ptr<float>()[i]) = row_of(grid_.place(patches.first + i));
    patches(x).addcmul_(table.index_select(0, rows.to(x.device())), weights.to(x.device()));
  });
}

ops::Angles Pass::angles(double theta, int64_t Patch::*first, int64_t Patch::*second) {
  const int64_t half = shape_.head_size / 4;
  ops::Angles all{take_floats(grid_.count(), 2 * half), take_floats(grid_.count(), 2 * half)};
  if (is_dry()) return all;
  std::vector<float> frequencies;
  frequencies.reserve(half);
  for (int64_t pair = 0; pair < half; ++pair)
    frequencies.push_back(static_cast<float>(std::pow(theta, -static_cast<double>(pair) / static_cast<double>(half))));
  for_chunks([&](RowRange patches) {
    const Tensor staged = at::empty({patches.count, 2 * half}, at::kFloat);
    auto* to = staged.data_ptr<float>();
    for (int64_t patch = patches.first; patch < patches.end(); ++patch) {
      for (const auto coordinate : {first, second}) {
        for (const float frequency : frequencies)
          *to++ = static_cast<float>(grid_.place(patch).*coordinate) * frequency;
      }
    }
    patches(all.cos).copy_(staged.cos());
    patches(all.sin).copy_(staged.sin());
  });
  return all;
}

Tensor Pass::attend(const Tensor& qkv, RowRange patches, double scale) {
  if (is_dry()) return at::empty({patches.count, shape_.query_width()}, qkv.options());
  const int64_t keys = grid_.count();
  ops::AttentionRows rows(attention_, {.queries = {&patches.count, 1}, .keys = {&keys, 1}}, qkv.device());
  const auto parts = qkv.unflatten(1, {3, shape_.heads, shape_.head_size}).unbind(1);
  return ops::attend(rows, {patches(parts[0]), parts[1], parts[2]}, {.scale = scale}).out.flatten(1);
}

Tensor Pass::pool(const Tensor& x) {
  Tensor means = take_floats(x.size(0) / shape_.token_patches(), x.size(1));
  if (!is_dry()) at::mean_out(means, x.unflatten(0, {means.size(0), -1}), 1);
  return means;
}

int64_t Pass::temporary_bytes() const {
  // At most two float32 copies of a chunk's widest rows are alive at once, with a few numbers for each row and head.
  const int64_t widest = std::max({shape_.width, shape_.query_width(), shape_.patch_values()});
  int64_t bytes = 4 * chunk_ * ((2 * widest) + (4 * shape_.heads) + 16);
  if (attention_.method != ops::AttentionMethod::Plain) return bytes;
  // The references' temporaries, and float32 copies of a matmul's input and result.
  const int64_t columns = std::max({widest, 2 * shape_.inner, 3 * shape_.query_width()});
  bytes += ops::reference_workspace_bytes(attention_.device, INT32_MAX, columns) + (12 * chunk_ * columns);
  return bytes + ops::call_bytes(attention_, {1, grid_.count(), grid_.count()}) +
         ops::plain_attention::scores_bytes(attention_, /*causal=*/false, chunk_, grid_.count());
}

}  // namespace finetune::vision
