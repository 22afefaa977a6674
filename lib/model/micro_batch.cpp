#include "model/micro_batch.h"

#include <ATen/ops/cos.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/tensor.h>

#include "ops/tensors.h"

namespace finetune {

namespace {

Tensor grid_positions(const MicroBatch& micro_batch, at::Device device) {
  std::vector<int64_t> positions;
  for (int64_t token = 0; token < micro_batch.tokens(); ++token) {
    for (const int64_t shift : micro_batch.position_shifts[token])
      positions.push_back(micro_batch.positions[token] + shift);
  }
  return ops::upload(positions, device).view({-1, 3});
}

ops::Angles place_angles(const MicroBatch& micro_batch, const Tensor& positions, const Rope& rope,
                         const std::optional<VisionSpec>& vision, ops::Arena& arena) {
  const ops::Angles angles{arena.take({micro_batch.tokens(), rope.pairs()}, at::kFloat),
                           arena.take({micro_batch.tokens(), rope.pairs()}, at::kFloat)};
  if (positions.is_meta()) return angles;
  const bool has_grid = vision && vision->rope_sections && !micro_batch.position_shifts.empty();
  const Tensor grid = has_grid ? grid_positions(micro_batch, positions.device()) : Tensor();  // [tokens, 3]
  const auto fill = [&](ops::RowRange tokens, const Rope::Speeds& speeds) {
    Tensor cos = tokens(angles.cos);
    Tensor sin = tokens(angles.sin);
    const Tensor frequencies = at::tensor(speeds.frequencies).to(sin.device(), /*non_blocking=*/true);
    at::mul_out(sin, tokens(has_grid ? grid.select(1, 0) : positions).unsqueeze(1), frequencies);
    // Every third pair follows the line, and the next the column.
    for (int64_t axis = 1; has_grid && axis < 3; ++axis) {
      const int64_t end = 3 * vision->rope_sections->at(axis);
      Tensor turned = sin.slice(1, axis, end, 3);
      at::mul_out(turned, tokens(grid).narrow(1, axis, 1), frequencies.slice(0, axis, end, 3));
    }
    at::cos_out(cos, sin).mul_(speeds.amplitude);
    sin.sin_().mul_(speeds.amplitude);
  };
  fill({0, micro_batch.tokens()}, rope.usual);
  int64_t first = 0;
  for (const int64_t count : micro_batch.lengths) {  // a row beyond usual_length shares no prefix, and so is one node
    const int64_t length = micro_batch.positions[first + count - 1] + 1;
    if (length > rope.usual_length) fill({first, count}, rope.speeds(length));
    first += count;
  }
  return angles;
}

Tensor look_up(const MicroBatch& micro_batch, const ModelSetup& setup, ops::Arena& arena) {
  const Architecture& model = setup.architecture;
  Tensor rows = arena.take({micro_batch.tokens(), model.depth() * model.layer_input_size}, setup.dtype);
  if (rows.is_meta()) return rows;
  const Tensor on_host = rows.is_cuda() ? at::empty(rows.sizes(), at::dtype(setup.dtype).pinned_memory(true)) : rows;
  std::vector<int64_t> ids = micro_batch.input_ids;
  for (const ViewTokens& view : micro_batch.views)
    std::fill_n(ids.begin() + view.first, view.count, model.vision.value().looked_up_id);
  for (int64_t token = 0; token < micro_batch.tokens(); ++token) setup.layer_input_table(ids[token], on_host[token]);
  if (rows.is_cuda()) ops::copy(on_host, rows);
  return rows;
}

std::vector<int64_t> lengths_by_token(const MicroBatch& micro_batch) {
  std::vector<int64_t> lengths;
  for (const int64_t length : micro_batch.lengths) lengths.insert(lengths.end(), length, length);
  return lengths;
}

}  // namespace

Tensor place_integers(std::span<const int64_t> values, ops::Arena& arena) {
  const Tensor target = arena.take({std::ssize(values)}, at::kLong);
  if (!target.is_meta()) ops::copy(ops::upload(values, arena.device()), target);
  return target;
}

MicroBatchInput::MicroBatchInput(const MicroBatch& micro_batch, const ModelSetup& setup, ops::Arena& arena)
    : input_ids(place_integers(micro_batch.input_ids, arena)),
      positions(place_integers(micro_batch.positions, arena)),
      row_lengths(setup.noise_alpha > 0 ? place_integers(lengths_by_token(micro_batch), arena) : Tensor()),
      dropout_keys(place_integers(micro_batch.dropout_keys, arena)),
      label_tokens(place_integers(micro_batch.label_tokens, arena)),
      labels(place_integers(micro_batch.labels, arena)),
      label_dropout_keys(arena.take(labels.sizes(), at::kLong)),
      label_counts(micro_batch.label_counts.empty() ? Tensor() : place_integers(micro_batch.label_counts, arena)),
      branches(!micro_batch.parents.empty()),
      views(micro_batch.views) {
  std::vector<ops::RowRange> pictures;
  for (const ViewTokens& view : views) pictures.push_back({view.first, view.count});
  const ops::TokenTree tree{micro_batch.lengths, micro_batch.parents, pictures};
  for (const ops::AttentionSetup& each : setup.attention)
    attention.emplace_back(each, tree, setup.micro_batch_tokens, arena.device());
  if (setup.architecture.is_recurrent())
    order.emplace(tree, ops::TokenOrder::Continued{micro_batch.cache_slots, micro_batch.positions},
                  setup.architecture.taps, arena);
  if (setup.architecture.layer_input_size > 0 && setup.embeds()) looked_up = look_up(micro_batch, setup, arena);
  if (!micro_batch.token_counts.empty() && setup.architecture.experts().count > 0)
    token_counts = place_integers(micro_batch.token_counts, arena);
  ops::gather_rows(dropout_keys, label_tokens, label_dropout_keys);
  if (const Architecture& model = setup.architecture; model.query_gain != 0) {
    query_scales = arena.take({micro_batch.tokens()}, at::kFloat);
    if (!query_scales.is_meta())
      query_scales.copy_(positions.div(model.query_period, "floor")).log1p_().mul_(model.query_gain).add_(1);
  }
  for (const Rope& rope : setup.architecture.ropes)
    angles.push_back(place_angles(micro_batch, positions, rope, setup.architecture.vision, arena));
}

Offload::Offload(ops::Arena& device, ops::Arena& host, int64_t bytes)
    : host_(host),
      buffers_{Buffer{device.take({bytes}, at::kByte), ops::SideStream(device.device())},
               Buffer{device.take({bytes}, at::kByte), ops::SideStream(device.device())}} {}

ops::Arena Offload::open(int64_t layer) const {
  const Buffer& buffer = buffers_[layer % 2];
  buffer.stream.join();
  return ops::Arena(buffer.bytes);
}

void Offload::store(int64_t layer, const ops::Arena& filled) {
  const ops::Tensor parked = stored_[layer] = host_.take({filled.peak()}, at::kByte);
  const Buffer& buffer = buffers_[layer % 2];
  buffer.stream.run([&] { ops::copy(buffer.bytes.narrow(0, 0, parked.numel()), parked); });
}

void Offload::prefetch(int64_t layer) {
  const auto entry = stored_.extract(layer);
  if (entry.empty()) return;
  const Buffer& buffer = buffers_[layer % 2];
  buffer.stream.run([&] { ops::copy(entry.mapped(), buffer.bytes.narrow(0, 0, entry.mapped().numel())); });
}

void Offload::fetch(int64_t layer) {
  prefetch(layer);
  buffers_[layer % 2].stream.join();
}

}  // namespace finetune
