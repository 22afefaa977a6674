#include "model/embeddings.h"

#include "model/micro_batch.h"
#include "ops/tensors.h"

namespace finetune {

AdaptedEmbeddings::AdaptedEmbeddings(const ModelSetup& setup, const AdapterLayout& layout, const BaseWeights& base,
                                     Tensor parameters, Tensor gradients, ops::Arena& arena)
    : layout_(layout), base_(base), parameters_(std::move(parameters)), gradients_(std::move(gradients)) {
  const Architecture& model = setup.architecture;
  if (const std::vector<int64_t>& ids = layout.style().embedding_ids; !ids.empty() && setup.embeds()) {
    std::vector<int64_t> rows(model.vocabulary, std::ssize(ids));
    for (int64_t row = 0; row < std::ssize(ids); ++row) rows[ids[row]] = row;
    row_ids_ = place_integers(ids, arena);
    row_of_token_ = place_integers(rows, arena);
  }
  if (!setup.has_head()) return;
  head_.gradient = layout.head().in(gradients_);
  if (std::vector<int64_t> ids = layout.style().head_ids; !ids.empty()) {
    ids.resize(ops::round_up(std::ssize(ids), 8), ids.back());  // which aligns their logits for a matmul
    head_.row_ids = place_integers(ids, arena);
    head_.row_gradient = layout.head_rows().in(gradients_);
  }
  if (const auto lora = layout.head_lora(parameters_)) {
    const int64_t lora_rank = ops::round_up(lora->lora_rank(), setup.lora_rank_multiple());
    head_.a = arena.take({lora_rank, model.hidden}, setup.dtype);
    head_.b = arena.take({base.head.size(0), lora_rank}, setup.dtype);
    head_.lora_gradient = layout.head_lora(gradients_);
  }
}

void AdaptedEmbeddings::refresh() const {
  const auto copy = [&](const AdapterTensor& whole, const AdapterTensor& rows, const Tensor& ids,
                        const Tensor& matrix) {
    if (!matrix.defined()) return;
    if (!whole.key.empty()) ops::copy(whole.in(parameters_), matrix.narrow(0, 0, whole.shape[0]));
    if (ids.defined())
      ops::scatter_rows(rows.in(parameters_).to(matrix.dtype()), ids.narrow(0, 0, rows.shape[0]), matrix);
  };
  copy(layout_.embedding(), layout_.embedding_rows(), row_ids_, base_.embedding);
  copy(layout_.head(), layout_.head_rows(), head_.row_ids, base_.head);
  if (head_.a.defined()) ops::place_lora(std::array{layout_.head_lora(parameters_).value()}, head_.a, head_.b);
}

void AdaptedEmbeddings::add_gradient(const Tensor& d_embedded, const Tensor& ids, double scale,
                                     ops::Arena& scratch) const {
  const ops::Arena::Scope scope(scratch);
  const Tensor buffer = scratch.take(d_embedded.sizes(), at::kFloat);
  if (layout_.style().embedding) ops::add_to_rows(d_embedded, ids, scale, buffer, layout_.embedding().in(gradients_));
  if (!row_ids_.defined()) return;
  // All the other tokens add to one spare row, so that the host need not find the trained ones.
  const Tensor rows = scratch.take(ids.sizes(), at::kLong);
  const Tensor sums = scratch.take({row_ids_.size(0) + 1, d_embedded.size(1)}, at::kFloat);
  ops::gather_rows(row_of_token_, ids, rows);
  ops::clear(sums);
  ops::add_to_rows(d_embedded, rows, scale, buffer, sums);
  ops::add(sums.narrow(0, 0, row_ids_.size(0)), layout_.embedding_rows().in(gradients_));
}

}  // namespace finetune
