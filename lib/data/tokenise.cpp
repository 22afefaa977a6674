#include "data/tokenise.h"

#include <algorithm>

#include "base/error.h"
#include "base/parallel.h"
#include "base/progress.h"
#include "text/chat.h"

namespace finetune {
namespace {

constexpr int64_t kRowsAtOnce = 16'384;  // bounds the memory of rows that are not yet packed

void check_ids(const Encoded& row, int64_t vocabulary) {
  const auto check = [&](int32_t id, const char* column) {
    if (id >= 0 && id < vocabulary) return;
    throw InputError("{} has the token {}, but the model's ids run from 0 to {}. Use the tokenizer of this model.",
                     column, id, vocabulary - 1);
  };
  for (const int32_t id : row.input_ids) check(id, "input_ids");
  for (const int32_t label : row.labels) {
    if (label != kNoLabel) check(label, "labels");
  }
}

}  // namespace

NumberedExamples Tokenising::run(const Rows& rows) {
  const int64_t total = std::ssize(rows);
  std::optional<ProgressBar> progress;
  if (total > 4 * kRowsAtOnce) progress.emplace("tokenising", total);
  ExamplesBuilder examples;
  Rows kept;
  for (int64_t start = 0; start < total; start += kRowsAtOnce) {
    std::vector<Encoded> batch(std::min(kRowsAtOnce, total - start));
    parallel_for(batch.size(),
                 [&](size_t i) { batch[i] = encode_row(encoder_, table_, rows[start + i], recipe_.model()); });
    for (size_t i = 0; i < batch.size(); ++i) {
      if (!count(rows[start + i], batch[i])) continue;
      examples.add({batch[i].input_ids, batch[i].labels});
      kept.push_back(rows[start + i]);
    }
    if (progress) progress->update(start + std::ssize(batch));
  }
  return {std::move(examples).finish(), std::move(kept)};
}

Encoded encode_row(const RowEncoder& encoder, const Table& table, int64_t row, const ModelText& model) {
  try {
    Encoded encoded = encoder(row);
    check_ids(encoded, model.vocabulary_size);
    return encoded;
  } catch (const InputError& error) {
    throw InputError("{}: {}", table.where(row), error.what());
  }
}

bool Tokenising::count(int64_t row, const Encoded& encoded) {
  const std::vector<int32_t>& labels = encoded.labels;
  if (labels.empty() || std::count(labels.begin() + 1, labels.end(), kNoLabel) == std::ssize(labels) - 1) {
    (encoded.target_cut ? cut_away_ : unlabelled_).push_back(row);
    return false;
  }
  if (encoded.prompt_cut) prompt_cut_.push_back(row);
  if (encoded.target_cut) target_cut_.push_back(row);
  if (encoded.target_empty) target_empty_.push_back(row);
  return true;
}

void Tokenising::report(Notices& notices) const {
  const auto warn = [&](const Rows& rows, std::string_view before, const std::string& after) {
    if (!rows.empty()) notices.warn("{} {}{}", before, table_.describe(rows), after);
  };
  const auto length = static_cast<int64_t>(recipe_.max_length());
  const std::string row_cap = length < recipe_.context()
                                  ? fmt::format("Raise preprocessing.global_max_sequence_length ({})", length)
                                  : fmt::format("Shorten the rows to the model's context ({} tokens)", length);
  const auto fix = [&](const std::optional<FeatureConfig>& feature) {
    if (!feature || !feature->max_sequence_length) return row_cap + ".";
    return fmt::format("{}, or raise the max_sequence_length of '{}' ({}).", row_cap, feature->name,
                       *feature->max_sequence_length);
  };
  warn(prompt_cut_, "Truncated the prompt of", ": its end is cut. " + fix(recipe_.config().input_feature));
  warn(target_cut_, "Truncated the target of",
       ": a target cut short does not teach the model to stop. " + fix(recipe_.config().output_feature));
  warn(cut_away_, "Dropped", " in which truncation left nothing to learn. " + row_cap + ".");
  warn(unlabelled_, "Dropped", " with nothing to learn: no assistant turn, or no label after the first token.");
  warn(target_empty_, "The target is empty in", ", which teaches the model to answer with nothing.");
  if (!recipe_.config().prompt.chat) return;
  for (const std::string& omission : recipe_.chat_template().omissions()) notices.warn("{}", omission);
}

}  // namespace finetune
