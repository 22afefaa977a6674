#pragma once

#include "report/page.h"
#include "report/table.h"

// What is made for people from the files of a run directory.
namespace finetune {

// What events may have besides the loss.
inline constexpr std::array kObjectiveMetrics = {
    "accuracy",   "f1_macro", "preference_accuracy", "likelihood_accuracy",  "margin", "reward",
    "reward_std", "kl",       "response_tokens",     "groups_without_spread"};

// The whole lines of metrics.jsonl.
std::vector<Json> read_metrics(const fs::path& run);
// `key` by update, from the events that have all of `filter`'s values.
Series series_of(const std::vector<Json>& events, const std::string& name, const Json& filter, const char* key,
                 double factor = 1);

// Each chart has a curve for each of the runs, which are names with directories.
std::vector<Chart> overlaid_curves(const std::vector<std::pair<std::string, fs::path>>& runs);

// The base's and the adapter's scores side by side, from the content of evaluation.json.
TextRows score_table(const Json& evaluation);
// Each label's precision, recall and F1.
TextRows class_table(const Json& scores);

// report.html, with whatever the run has written so far.
void write_run_report(const fs::path& run);

// README.md in the adapter's folder, once there is a summary.
void write_model_card(const fs::path& run, const fs::path& adapter);

}  // namespace finetune
