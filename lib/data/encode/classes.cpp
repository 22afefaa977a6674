#include "data/encode/classes.h"

#include <cmath>

#include "base/strings.h"
#include "base/unicode.h"
#include "data/encode/raw_rows.h"

namespace finetune {
namespace {

constexpr size_t kMostClasses = 1000;

// A key that is equal for labels that are equal as numbers. Beyond 2^53, a double cannot tell numbers apart.
std::string value_of(std::string_view label) {
  const std::optional<double> number = read_number(label.substr(label.starts_with('+') ? 1 : 0));
  return number && std::abs(*number) < 0x1p53 ? fmt::format("{}", *number + 0.0) : std::string(label);  // -0 is 0
}

// A key that is also equal for labels that differ only in case, spaces, Unicode form or a final full stop.
std::string look_of(std::string_view label) {
  const std::string plain = lower_case(unicode::normalize(label, {.composed = true, .compatible = true}));
  std::string look;
  for (const char32_t code : unicode::codes_of(plain)) {
    if (!unicode::is_white_space(code) && code != U'\u200B' && code != U'\uFEFF') unicode::append(look, code);
  }
  if (look.size() > 1 && look.ends_with('.')) look.pop_back();
  return value_of(look);
}

// A key that is equal for the labels of one class.
std::string class_key(std::string_view label, SimilarLabels similar) {
  if (similar == SimilarLabels::Distinct) return std::string(label);
  return similar == SimilarLabels::Merge ? look_of(label) : value_of(label);
}

}  // namespace

std::string label_in(const Cell& cell, const FeatureConfig& feature) {
  return feature.lowercase ? lower_case(trim(cell.text)) : std::string(trim(cell.text));
}

// A number gets its shortest spelling, since 1.0 is how pandas writes the 1 of a column with gaps. Any other label gets
// its commonest.
std::set<std::string> choose_spellings(const std::map<std::string, int64_t>& counts, SimilarLabels similar,
                                       const std::string& column) {
  std::map<std::string, std::string> best;  // by class
  for (const auto& [label, rows] : counts) {
    std::string& kept = best.try_emplace(class_key(label, similar), label).first->second;
    if (value_of(label) == value_of(kept) ? label.size() < kept.size() : rows > counts.at(kept)) kept = label;
  }
  std::set<std::string> spellings;
  std::map<std::string, std::string> by_look;
  for (const auto& [key, label] : best) {
    spellings.insert(label);
    const auto [first, alone] = by_look.try_emplace(look_of(label), label);
    if (alone || similar == SimilarLabels::Distinct) continue;
    throw InputError(
        "'{}' has the labels {} and {}, which differ only in case, spaces, a full stop or Unicode form. Set "
        "preprocessing.similar_labels to `merge` if they are one class, or to `distinct` if they are two.",
        column, excerpt(first->second), excerpt(label));
  }
  return spellings;
}

int64_t longest_class(const Classes& classes) {
  int64_t longest = 0;
  for (const auto& [label, ids] : classes) longest = std::max(longest, std::ssize(ids));
  return longest;
}

Classes classes_in(const Examples& examples, const Config& config) {
  std::map<std::string, int64_t> counts;
  Classes classes;
  for (int64_t row = 0; row < examples.size(); ++row) {
    const std::string label(examples.tag(row).text);
    if (++counts[label] == 1) classes[label] = question_of(examples[row]).answer;
  }
  const std::set<std::string> kept =
      choose_spellings(counts, config.preprocessing.similar_labels, config.output_feature.value().column);
  std::erase_if(classes, [&](const auto& entry) { return !kept.contains(entry.first); });
  return classes;
}

Examples respelled(const Examples& examples, const Classes& classes, const Config& config) {
  const SimilarLabels similar = config.preprocessing.similar_labels;
  std::map<std::string, const Classes::value_type*> by_key;
  for (const auto& own : classes) by_key[class_key(own.first, similar)] = &own;
  const auto replacement = [&](int64_t row) {  // null if the row needs no change
    const std::string label(examples.tag(row).text);
    const auto found = classes.contains(label) ? by_key.end() : by_key.find(class_key(label, similar));
    return found == by_key.end() ? nullptr : found->second;
  };
  if (classes.empty() || std::ranges::none_of(examples.rows(), replacement)) return examples;

  ExamplesBuilder all;
  for (int64_t row = 0; row < examples.size(); ++row) {
    Tag tag = examples.tag(row);
    if (const auto* own = replacement(row)) {
      const Encoded joined = join_answers({question_of(examples[row]).prompt}, {Encoded{own->second}}, SIZE_MAX);
      tag.text = own->first;
      all.add({joined.input_ids, joined.labels}, tag);
    } else {
      all.add(examples[row], tag);
    }
  }
  return std::move(all).finish();
}

Classes find_classes(const Examples& training, const Config& config) {
  const FeatureConfig& feature = config.output_feature.value();
  Classes classes = classes_in(training, config);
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
