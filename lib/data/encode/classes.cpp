#include "data/encode/classes.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "data/read/encoding.h"
#include "data/split/keys.h"

namespace finetune {
namespace {

constexpr size_t kMostClasses = 1000;

// The same for labels that differ only in case, in their Unicode form, by a final full stop, or as 1 does from 1.0.
std::string look_of(std::string_view label) {
  if (const std::optional<double> number = read_number(label)) return fmt::format("{}", *number);
  if (label.ends_with('.')) label.remove_suffix(1);
  return lower_case(unicode::normalize(label, {.composed = true, .compatible = true}));
}

}  // namespace

std::string label_in(const Cell& cell, const FeatureConfig& feature) {
  return feature.lowercase ? lower_case(trim(cell.text)) : std::string(trim(cell.text));
}

Classes find_classes(const Examples& training, const Config& config) {
  const FeatureConfig& feature = config.output_feature.value();
  Classes classes;
  std::map<std::string, std::string> spellings;  // by their look
  for (int64_t row = 0; row < training.size(); ++row) {
    const auto [entry, is_new] = classes.try_emplace(std::string(training.tag(row).text));
    if (!is_new) continue;
    entry->second = question_of(training[row]).answer;
    const auto [first, alone] = spellings.try_emplace(look_of(entry->first), entry->first);
    if (alone || config.preprocessing.allow_similar_labels) continue;
    throw InputError(
        "'{}' has the labels {} and {}. If they are one class, spell them alike; the output's preprocessing.lowercase "
        "does that for capitals. If they are two, set preprocessing.allow_similar_labels to true.",
        feature.column, excerpt(first->second), excerpt(entry->first));
  }
  if (classes.size() > kMostClasses) {
    throw InputError("'{}' has {} different labels, and a category may have {}. Use `type: text`.", feature.column,
                     classes.size(), kMostClasses);
  }
  if (classes.size() < 2) {
    throw InputError("'{}' is {} in every training row, which leaves nothing to choose. Add rows of other labels.",
                     feature.column, excerpt(classes.begin()->first));
  }
  return classes;
}

void warn_of_unknown_labels(const Examples& examples, std::string_view rows, const Classes& classes) {
  std::vector<std::string_view> unknown;
  for (int64_t row = 0; row < examples.size() && !classes.empty(); ++row) {
    if (const auto label = examples.tag(row).text; !classes.contains(std::string(label))) unknown.push_back(label);
  }
  if (unknown.empty()) return;
  log::warning(
      "{} of {} have a label that no training row has, such as {}, and count as wrong. Correct the labels, or "
      "set preprocessing.split.type to stratify.",
      unknown.size(), rows, excerpt(unknown[0]));
}

}  // namespace finetune
