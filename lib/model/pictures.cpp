#include "model/pictures.h"

#include "vision/features.h"

namespace finetune {

void place_pictures(const ModelSetup& setup, const MicroBatchInput& input, const Tensor& embedded,
                    ops::Arena& scratch) {
  const Tensor& deep = input.shared.deep_features;
  if (deep.defined()) ops::clear(deep);
  const ops::Arena::Scope scope(scratch);
  const ops::RowRange own{0, embedded.size(1)};
  const ops::RowRange later{own.count, setup.deep_width()};
  // A GPU takes the features in contiguous chunks, through pinned memory.
  const bool uploads = setup.target == at::kCUDA;
  const Tensor uploaded = uploads ? scratch.take({setup.chunk_tokens, later.end()}, setup.dtype) : Tensor();
  if (input.views.empty()) return;

  setup.picture_features->read(input.views, [&](const ViewTokens& view, const Tensor& features) {
    ops::for_chunks(view.count, setup.chunk_tokens, [&](ops::RowRange rows) {
      Tensor chunk = rows(features);
      if (uploads) {
        const Tensor pinned = at::empty(chunk.sizes(), at::dtype(setup.dtype).pinned_memory(true)).copy_(chunk);
        ops::copy(pinned, chunk = uploaded.narrow(0, 0, rows.count));
      }
      const ops::RowRange tokens{view.first + rows.first, rows.count};
      ops::copy(own.columns(chunk), tokens(embedded));
      if (deep.defined()) ops::copy(later.columns(chunk), tokens(deep));
    });
  });
}

// After the last layer only the tokens that predict labels are left, and none of those is a picture's.
void add_deep_features(const ModelSetup& setup, const MicroBatchInput& input, int64_t layer, const Tensor& hidden) {
  const ops::RowRange columns{layer * hidden.size(1), hidden.size(1)};
  if (columns.first < setup.deep_width() && layer + 1 < setup.architecture.depth())
    ops::add(columns.columns(input.shared.deep_features), hidden);
}

void clear_picture_rows(const MicroBatchInput& input, ops::RowRange rows, const Tensor& gradient) {
  for (const ViewTokens& view : input.views) {
    const int64_t first = std::max(view.first, rows.first);
    const int64_t end = std::min(view.end(), rows.end());
    if (first < end) ops::clear(gradient.narrow(0, first - rows.first, end - first));
  }
}

}  // namespace finetune
