#include "data/encode/tokenise.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/parallel.h"
#include "base/progress.h"

namespace finetune {
namespace {

constexpr int64_t kRowsAtOnce = 16'384;  // bounds the memory of rows that are not yet packed
constexpr size_t kMostRemarks = 50;      // data may have another key in every row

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
  corrections_.insert(encoded.corrections.begin(), encoded.corrections.end());
  for (const Remark& remark : encoded.remarks) {
    auto& [rows, turns, last_row] = remarks_.try_emplace(remark, Count{{0, row}}).first->second;
    rows = {rows.rows + (std::exchange(last_row, row) == row ? 0 : 1), std::min(rows.first_row, row)};
    ++turns;
  }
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

  std::vector<std::pair<Remark, Count>> remarks(remarks_.begin(), remarks_.end());
  std::ranges::stable_sort(remarks, std::greater(), [](const auto& entry) { return entry.second.rows.rows; });
  for (const auto& [remark, count] : std::span(remarks).first(std::min(remarks.size(), kMostRemarks))) {
    const std::string turns =
        remark.of_turn ? fmt::format("{} turn{} of ", count.turns, count.turns == 1 ? "" : "s") : "";
    notices.warn("{}, in {}{}. {}", remark.what, turns, table_.describe(count.rows), remark.advice);
  }
  if (remarks.size() > kMostRemarks) notices.warn("{} rarer warnings are not shown.", remarks.size() - kMostRemarks);
  for (const std::string& correction : corrections_) notices.correct(correction);
}

}  // namespace finetune
