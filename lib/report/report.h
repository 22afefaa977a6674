#pragma once

#include "base/json.h"
#include "config/traits.h"
#include "score/text_scores.h"

namespace finetune {

// Reads what a run records (metrics.jsonl, summary.json, its config and the scores of `evaluate`), and converts the
// records for TensorBoard and MLflow.

// The metrics that an event may have besides the loss.
inline const std::vector<const char*> kObjectiveMetrics = [] {
  std::vector<const char*> names = {
      "accuracy",   "f1_macro", "preference_accuracy", "likelihood_accuracy",  "margin", "reward",
      "reward_std", "kl",       "response_tokens",     "groups_without_spread"};
  names.insert(names.end(), kTaskScores.begin(), kTaskScores.end());
  return names;
}();

// The events of metrics.jsonl, without a last line that was cut short.
std::vector<Json> read_metrics(const fs::path& run);

// A run keeps the scores of `evaluate` in one file for each set of rows.
constexpr const char* kFirstEvaluation = "evaluation.json";
constexpr const char* kLaterEvaluations = "evaluations";
// The file, relative to the run, for any set of rows but the first to be evaluated.
fs::path later_evaluation_file(std::string_view data_hash);
// The run's evaluation files, with kFirstEvaluation in front. The user's own files are not listed.
std::vector<fs::path> evaluation_files(const fs::path& run);
// The folder of the adapter's ScoredAnswers, in one file for each set of rows, and those files.
constexpr const char* kAnswerScores = "answer_scores";
std::vector<fs::path> answer_score_files(const fs::path& run);

// The runs of a sweep's finished trials, the best first if they are ranked. Any other path gives only itself.
std::vector<fs::path> runs_in(const fs::path& path);
// A sweep's best trial, or else the path itself. A sweep that has no best trial is an InputError.
fs::path best_run_in(const fs::path& path);

using Scalars = std::vector<std::pair<std::string, double>>;
// The numbers of a line of metrics.jsonl, with names such as train/loss.
Scalars scalars_of(const Json& event);
// The numbers of summary.json, with names such as test_loss and test_accuracy.
Scalars scores_of(const Json& summary);

// A config's settings by dotted key. A list of scalars is one value.
std::vector<std::pair<std::string, OrderedJson>> flatten_settings(const OrderedJson& config,
                                                                  const std::string& section = "");

// An event file for TensorBoard, which mirrors metrics.jsonl.
class TensorBoardLog {
 public:
  // Starts with the events so far. Older event files are deleted, since they may hold steps that a resumed run repeats.
  TensorBoardLog(const fs::path& folder, const std::vector<Json>& events);

  void add(const Json& event);

 private:
  AppendedFile file_;
};

using TextRows = std::vector<std::vector<std::string>>;  // the first is the header

// A value for people to read: a dash for null, and a fraction to four digits.
std::string show(const Json& value);
// In aligned columns, for a terminal.
std::string format_table(const TextRows& rows);
// A cell that a spreadsheet would take for a formula gets an apostrophe before it. A number is no formula.
std::string format_csv(const TextRows& rows);
// Writes objects: as JSON Lines if the file's name ends in .jsonl, else as CSV, with a column for each key.
void write_records(const fs::path& path, const std::vector<OrderedJson>& records);
bool names_json_lines(const fs::path& path);

struct Series {
  std::string name;
  std::vector<std::pair<double, double>> points;
};

struct Chart {
  std::string title;
  std::string x_label;
  std::vector<Series> series;
  bool from_zero = true;
  double bar_width = 0;  // above 0, each point is the left corner of a bar
};

// One self-contained HTML file, with no script. Every argument is plain text, and is escaped.
class Page {
 public:
  Page(const std::string& title, const std::string& subtitle);

  void heading(const std::string& text);
  void subheading(const std::string& text);
  void paragraph(const std::string& text);
  void figures(const std::vector<std::pair<std::string, std::string>>& labelled);
  // Charts without points are left out.
  void charts(const std::vector<Chart>& charts);
  // `links` are relative addresses for the first cells of the rows below the header. Those cells also show the
  // `thumbnails` of their `entries`.
  void table(const TextRows& rows, const std::vector<std::string>& links = {}, const Json& entries = {});
  // In a fixed-width font, so that padding aligns the numbers.
  void number_table(const TextRows& rows);
  // Counts by row and then by column, each shaded by its share of its row. The columns are named as the rows are, and
  // a count that is left out is 0.
  void heat_map(const std::string& corner, const Json& counts);
  // A row whose answer is not the expected one, with what differs marked in both, and the entry's pictures.
  void difference(const std::string& place, const std::string& faults, const std::string& prompt,
                  const Difference& texts, const Json& entry);
  void code(const std::string& text);
  void save(const fs::path& path) const;

 private:
  std::string html_;
};

// Reports for people, made from the files of a run directory.

// Each chart has one curve for each run. A run is given as its name and its directory.
std::vector<Chart> overlaid_curves(const std::vector<std::pair<std::string, fs::path>>& runs);

// The base's, the parent's and the adapter's scores side by side, from the content of evaluation.json.
TextRows score_table(const Json& evaluation);
// The evaluation's worst answers and highest losses. For a terminal, differences are marked as `git diff --word-diff`
// does.
void add_worst_rows(Page& page, const Json& evaluation);
std::string describe_worst(const Json& rows);
// Each text on its own lines, after its label.
std::string labelled_lines(const std::vector<std::pair<std::string, std::string>>& labelled);
// Each label's precision, recall and F1.
TextRows class_table(const Json& scores);

// report.html, with whatever the run has written so far.
void write_run_report(const fs::path& run);

// README.md in the adapter's folder, once there is a summary.
void write_model_card(const fs::path& run, const fs::path& adapter);

}  // namespace finetune
