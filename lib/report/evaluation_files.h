#pragma once

#include <string_view>
#include <vector>

#include "base/files.h"

// Where a run keeps the scores of `evaluate`: one file for each set of rows.
namespace finetune {

constexpr const char* kFirstEvaluation = "evaluation.json";
constexpr const char* kLaterEvaluations = "evaluations";

// Relative to the run, for other rows than the first to be evaluated.
fs::path later_evaluation_file(std::string_view data_hash);

// Those that the run has, with the first in front. Files that users put beside them are not listed.
std::vector<fs::path> evaluation_files(const fs::path& run);

}  // namespace finetune
