#include "train/untrained_tokens.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "text/tokenizer.h"

namespace finetune {
namespace {

constexpr int64_t kRowsAtOnce = 256;

// An embedding that pretraining never used has decayed to nothing, or has drifted together with the other unused
// ones, among which is the embedding's last.
std::vector<int64_t> find_suspects(const Tensor& matrix, const std::vector<int64_t>& ids) {
  const int64_t last = matrix.size(0) - 1;
  const auto lengths = [](const Tensor& rows) { return rows.to(at::kFloat).norm(2, 1); };
  const auto typical = lengths(matrix.slice(0, 0, last, (last / kRowsAtOnce) + 1)).median().item<double>();
  std::vector<int64_t> suspects;
  ops::for_chunks(std::ssize(ids), kRowsAtOnce, [&](ops::RowRange part) {
    const Tensor index = at::tensor(at::IntArrayRef(ids).slice(part.first, part.count));
    const Tensor rows = matrix.index_select(0, index).to(at::kFloat);
    const Tensor odd =
        (lengths(rows) < 0.02 * typical) | ((lengths(rows - matrix[last]) < 0.05 * typical) & (index != last));
    const Tensor found = index.masked_select(odd);
    for (int64_t i = 0; i < found.numel(); ++i) suspects.push_back(found[i].item<int64_t>());
  });
  return suspects;
}

// Removes the ids that are not special, and gives the first few tokens' names.
std::string keep_special(std::vector<int64_t>& ids, const fs::path& tokenizer_folder) {
  constexpr size_t kShown = 10;
  std::unique_ptr<Tokenizer> tokenizer;
  try {
    tokenizer = load_tokenizer(tokenizer_folder);
    std::erase_if(ids, [&](int64_t id) { return !tokenizer->is_special(static_cast<int32_t>(id)); });
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): rows that are already tokenised need no tokenizer
  }
  std::vector<std::string> names;
  for (const int64_t id : std::span(ids).first(std::min(ids.size(), kShown))) {
    names.push_back(tokenizer ? tokenizer->decode(std::array{static_cast<int32_t>(id)}, false) : std::to_string(id));
  }
  return join(names);
}

}  // namespace

std::vector<int64_t> find_untrained_tokens(const Job& job, const WeightFiles& files) {
  const Architecture& model = job.setup.architecture;
  const AdapterLayout& layout = job.adapter.layout;
  const AdapterStyle& style = layout.style();
  const bool adapts_head = style.head || layout.has_head_lora();
  if (style.embedding && (adapts_head || style.frozen_embedding || style.scalar == ScalarUse::Reward)) return {};

  std::vector<bool> used(model.vocabulary);
  for (const int32_t id : job.splits.training.arrays().input_ids) used[id] = true;
  for (const int64_t id : style.embedding_ids) used[id] = false;
  std::vector<int64_t> ids;
  for (int64_t id = 0; id < model.stored_vocabulary; ++id) {
    if (used[id]) ids.push_back(id);
  }
  const Tensor embedding = files.floats(model.embedding_path() + ".weight", {model.stored_vocabulary, model.hidden});
  ids = find_suspects(embedding, ids);
  files.release(embedding);
  if (ids.empty()) return {};
  const std::string names = keep_special(ids, model.tokenizer.folder);
  if (ids.empty()) return {};
  if (style.embedding || adapts_head) {
    throw ConfigError(
        "adapter: the rows use special tokens that the base never trained: {}. Their rows cannot be trained beside "
        "only "
        "one of embed_tokens and lm_head. Set modules_to_save to [embed_tokens, lm_head], or adapt neither.",
        names);
  }
  log::note("the rows use special tokens that the base never trained, so the adapter trains their rows too: {}.",
            names);
  return ids;
}

}  // namespace finetune
