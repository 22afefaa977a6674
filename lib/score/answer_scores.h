#pragma once

#include <map>

#include "base/json.h"

namespace finetune {

// One answer's scores, by the names of kTaskScores, `fields.PATH` and `reward`.
using NamedScores = std::map<std::string, double>;

// An answer without any block of reasoning, or white space around it.
std::string_view after_reasoning(std::string_view text);

// The expected answer decides which scores apply: those of text always, and those of JSON or of tool calls too.
NamedScores score_answer(std::string_view expected, std::string_view response);

// A score by its name, from the result of ScoredAnswers::summary or any other metrics.
std::optional<double> find_score(const Json& metrics, const std::string& name);

// One model's scores on some rows.
struct ScoredAnswers {
  static constexpr int kVersion = 1;
  static constexpr size_t kMostFields = 100;  // JSON whose keys are data may have other fields in every row

  struct Answer {
    int64_t row;
    // Two runs have answered the same question if either key is equal. The hash of the row's cells survives another
    // template, and the hash of the question's text survives other columns.
    std::vector<std::string> keys;
    NamedScores scores;
  };

  size_t count_fields() const;
  // The scores, in the order in which they are shown. Only the commonest fields are among them.
  std::vector<std::string> names() const;
  // Each score's mean over the answers that have the score, with `fields`, `intervals`, `field_intervals` and `counts`.
  OrderedJson summary() const;
  // Up to `count` of the answers that are not right, the worst first.
  std::vector<size_t> worst(size_t count) const;

  // The file's name follows from the questions, so new scores replace only the scores of the same questions.
  void save(const fs::path& folder) const;
  static ScoredAnswers load(const fs::path& file);

  std::string data;    // the rows' name
  std::string schema;  // a hash of the schema that the answers were held to, if any
  std::vector<Answer> answers;
};

// One score of two models, on the questions that both have answered.
struct PairedScore {
  std::string name;
  int64_t answers;
  double first;
  double second;
  double p_value;

  bool is_significant() const { return p_value < 0.05; }
};

std::vector<PairedScore> pair_scores(const ScoredAnswers& first, const ScoredAnswers& second);

}  // namespace finetune
