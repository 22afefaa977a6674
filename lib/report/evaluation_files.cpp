#include "report/evaluation_files.h"

#include <algorithm>
#include <string>

namespace finetune {
namespace {

constexpr size_t kHashDigits = 16;

bool is_named_by_hash(const fs::path& file) {
  const std::string stem = file.stem();
  return file.extension() == ".json" && stem.size() == kHashDigits &&
         stem.find_first_not_of("0123456789abcdef") == std::string::npos;
}

}  // namespace

fs::path later_evaluation_file(std::string_view data_hash) {
  return fs::path(kLaterEvaluations) / (std::string(data_hash.substr(0, kHashDigits)) + ".json");
}

std::vector<fs::path> evaluation_files(const fs::path& run) {
  std::vector<fs::path> files;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(run / kLaterEvaluations, absent)) {
    if (is_named_by_hash(entry)) files.push_back(entry);
  }
  std::ranges::sort(files);
  if (fs::exists(run / kFirstEvaluation)) files.insert(files.begin(), run / kFirstEvaluation);
  return files;
}

}  // namespace finetune
