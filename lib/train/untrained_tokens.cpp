#include "train/untrained_tokens.h"

#include <ATen/TensorOperators.h>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "text/tokenizer.h"

namespace finetune {
namespace {

constexpr int64_t kRowsAtOnce = 256;

// An embedding that pretraining never used has decayed to nothing, or has drifted together with the other unused
// ones, among which is the embedding's last.
std::vector<int32_t> find_suspects(const Tensor& matrix, const std::vector<int64_t>& ids) {
  const int64_t last = matrix.size(0) - 1;
  const auto lengths = [](const Tensor& rows) { return rows.to(at::kFloat).norm(2, 1); };
  const auto typical = lengths(matrix.slice(0, 0, last, (last / kRowsAtOnce) + 1)).median().item<double>();
  std::vector<int32_t> suspects;
  ops::for_chunks(std::ssize(ids), kRowsAtOnce, [&](ops::RowRange part) {
    const Tensor index = ops::upload(std::span(ids).subspan(part.first, part.count), matrix.device());
    const Tensor rows = matrix.index_select(0, index);
    const Tensor odd =
        (lengths(rows) < 0.02 * typical) | ((lengths(rows - matrix[last]) < 0.05 * typical) & (index != last));
    const Tensor found = index.masked_select(odd).cpu();
    for (int64_t i = 0; i < found.numel(); ++i) suspects.push_back(found[i].item<int32_t>());
  });
  return suspects;
}

}  // namespace

void warn_of_untrained_tokens(const Model& model, const AdapterStyle& adapter, const Examples& rows) {
  if (adapter.embedding) return;
  const int64_t vocabulary = model.setup().architecture.vocabulary;
  std::vector<bool> used(vocabulary);
  for (const int32_t id : rows.arrays().input_ids) used[id] = true;
  for (const int64_t id : adapter.embedding_ids) used[id] = false;
  std::vector<int64_t> ids;
  for (int64_t id = 0; id < vocabulary; ++id) {
    if (used[id]) ids.push_back(id);
  }
  const std::vector<int32_t> suspects = find_suspects(model.base().embedding.narrow(0, 0, vocabulary), ids);
  if (suspects.empty()) return;

  std::vector<std::string> names;
  try {
    const std::unique_ptr<Tokenizer> tokenizer = load_tokenizer(model.setup().architecture.tokenizer.folder);
    for (const int32_t id : suspects) {
      if (tokenizer->is_special(id)) names.push_back(tokenizer->decode({&id, 1}, false));
    }
  } catch (const InputError&) {  // rows that are already tokenised need no tokenizer
    for (const int32_t id : suspects) names.push_back(std::to_string(id));
  }
  if (names.empty()) return;
  names.resize(std::min<size_t>(names.size(), 10));
  log::warning(
      "the rows use special tokens whose embeddings look untrained: {}. The model may not learn to tell them "
      "apart, or to stop. Use the model's instruct version, or train their rows: name them in "
      "model_parameters.new_tokens, or set adapter.modules_to_save to [embed_tokens, lm_head].",
      join(names));
}

}  // namespace finetune
