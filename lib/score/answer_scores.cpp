#include "score/answer_scores.h"

#include <span>

#include "base/sha256.h"
#include "base/strings.h"
#include "config/traits.h"
#include "score/statistics.h"
#include "score/text_scores.h"
#include "text/tool_calls.h"

namespace finetune {

// These names are a stored format.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ScoredAnswers::Answer, row, keys, scores)

namespace {

constexpr std::string_view kFence = "```";

std::string_view inside_fence(std::string_view text) {
  const size_t line_end = text.find('\n');
  const bool fenced = text.starts_with(kFence) && text.ends_with(kFence) && line_end < text.size();
  return fenced ? Span{line_end, text.size() - kFence.size()}.of(text) : text;
}

// Json, unlike OrderedJson, compares objects whatever the order of their keys.
std::optional<Json> value_of(std::string_view text) {
  const std::optional<OrderedJson> value = read_json_answer(text);
  return value ? std::optional<Json>(std::in_place, *value) : std::nullopt;
}

// A list is one field. `response` is null where the response lacks the field.
void score_fields(const Json& expected, const Json* response, const std::string& prefix, NamedScores& scores) {
  for (const auto& [key, value] : expected.items()) {
    const Json* given = response != nullptr && response->contains(key) ? &response->at(key) : nullptr;
    if (value.is_object() && !value.empty()) {
      score_fields(value, given, prefix + key + ".", scores);
    } else {
      scores[prefix + key] = given != nullptr && *given == value ? 1 : 0;
    }
  }
}

// A response may be in a code block only if the expected answer is.
void score_json(std::string_view expected, std::string_view response, NamedScores& scores) {
  const std::optional<Json> wanted = value_of(inside_fence(expected));
  if (!wanted || !wanted->is_structured()) return;
  const std::optional<Json> given = value_of(expected.starts_with(kFence) ? inside_fence(response) : response);
  scores["json_valid"] = given ? 1 : 0;
  scores["json_match"] = given && *given == *wanted ? 1 : 0;
  if (wanted->is_object()) score_fields(*wanted, given ? &*given : nullptr, std::string(kFieldScore), scores);
}

// Parallel calls may come in any order.
void score_calls(std::string_view expected, std::string_view response, NamedScores& scores) {
  const auto calls_in = [](std::string_view text) {
    std::vector<std::pair<std::string, Json>> calls;
    for (const auto& [name, arguments] : parse_tool_calls(text, /*starts_in_reasoning=*/false, {}).calls)
      calls.emplace_back(name, value_of(arguments).value_or(arguments));
    return calls;
  };
  const auto wanted = calls_in(expected);
  if (wanted.empty()) return;
  const auto given = calls_in(response);
  const auto name = &std::pair<std::string, Json>::first;
  scores["tool_name_match"] = std::ranges::is_permutation(wanted, given, {}, name, name) ? 1 : 0;
  scores["tool_arguments_match"] = std::ranges::is_permutation(wanted, given) ? 1 : 0;
}

// The user's own score counts most, then whether the structure is right, and last the text.
std::tuple<double, double, double> merit_of(const NamedScores& scores) {
  Observations structure;
  for (const auto& [name, value] : scores)
    if (name.starts_with("json_") || name.starts_with("tool_") || is_field_score(name)) structure.add(0, value);
  const double text = scores.contains("chrf") ? scores.at("chrf") : 0;
  return {scores.contains("reward") ? scores.at("reward") : INFINITY,
          structure.by_row.empty() ? text : structure.mean(), text};
}

bool is_right(const NamedScores& scores) {
  return !scores.contains("reward") &&
         std::ranges::any_of(std::array{"exact_match", "json_match", "tool_arguments_match"},
                             [&](const char* name) { return scores.contains(name) && scores.at(name) == 1; });
}

// How many answers have each score.
std::map<std::string, int64_t> count_scores(const std::vector<ScoredAnswers::Answer>& answers) {
  std::map<std::string, int64_t> counts;
  for (const ScoredAnswers::Answer& answer : answers)
    for (const auto& [name, value] : answer.scores) ++counts[name];
  return counts;
}

}  // namespace

// The block may have been opened in the prompt.
std::string_view after_reasoning(std::string_view text) {
  const size_t end = text.find(kReasoningClose);
  const bool quoted = trim(text).find_first_of("{[") == 0 && read_json_answer(text);
  return trim(end == std::string_view::npos || quoted ? text : text.substr(end + kReasoningClose.size()));
}

NamedScores score_answer(std::string_view expected, std::string_view response) {
  NamedScores scores = {{"exact_match", trim(expected) == trim(response) ? 1 : 0},
                        {"chrf", chrf(expected, response)},
                        {"rouge_l", rouge_l(expected, response)}};
  score_json(after_reasoning(expected), after_reasoning(response), scores);
  score_calls(after_reasoning(expected), after_reasoning(response), scores);
  return scores;
}

std::optional<double> find_score(const Json& metrics, const std::string& name) {
  const Json::json_pointer place =
      is_field_score(name) ? "/fields"_json_pointer / name.substr(kFieldScore.size()) : Json::json_pointer() / name;
  return metrics.contains(place) && metrics[place].is_number() ? std::optional(metrics[place].get<double>())
                                                               : std::nullopt;
}

size_t ScoredAnswers::count_fields() const {
  return std::ranges::count_if(count_scores(answers), [](const auto& score) { return is_field_score(score.first); });
}

std::vector<std::string> ScoredAnswers::names() const {
  std::map<std::string, int64_t> counts = count_scores(answers);
  std::vector<std::string> names;
  for (const char* name : kTaskScores)
    if (counts.contains(name)) names.emplace_back(name);
  if (counts.contains("reward")) names.emplace_back("reward");
  for (const auto& [name, count] : counts)
    if (is_field_score(name)) names.push_back(name);
  const auto fields = std::ranges::find_if(names, is_field_score);
  if (names.end() - fields <= static_cast<ptrdiff_t>(kMostFields)) return names;
  std::stable_sort(fields, names.end(),
                   [&](const auto& one, const auto& other) { return counts[one] > counts[other]; });
  names.erase(fields + kMostFields, names.end());
  return names;
}

OrderedJson ScoredAnswers::summary() const {
  OrderedJson means = OrderedJson::object();
  OrderedJson rest = OrderedJson::object();
  for (const std::string& name : names()) {
    Observations values;
    for (const Answer& answer : answers)
      if (answer.scores.contains(name)) values.add(answer.row, answer.scores.at(name));
    const bool field = is_field_score(name);
    const std::string key = field ? name.substr(kFieldScore.size()) : name;
    (field ? rest["fields"] : means)[key] = values.mean();
    const std::array<double, 2> interval = interval_of(values, /*bounded=*/name != "reward");
    if (!std::isnan(interval[0])) rest[field ? "field_intervals" : "intervals"][key] = interval;
    rest["counts"][name] = std::llround(values.all.answers);
  }
  means.update(rest);
  return means;
}

std::vector<size_t> ScoredAnswers::worst(size_t count) const {
  std::vector<std::pair<std::tuple<double, double, double>, size_t>> wrong;
  for (size_t index = 0; index < answers.size(); ++index) {
    const NamedScores& scores = answers[index].scores;
    if (!scores.empty() && !is_right(scores)) wrong.emplace_back(merit_of(scores), index);
  }
  std::ranges::sort(wrong);
  std::vector<size_t> indices;
  for (const auto& [merit, index] : std::span(wrong).first(std::min(count, wrong.size()))) indices.push_back(index);
  return indices;
}

void ScoredAnswers::save(const fs::path& folder) const {
  constexpr size_t kNameDigits = 16;
  Sha256 hash;
  hash.add(schema);
  for (const Answer& answer : answers) hash.add(answer.keys.at(0));
  make_directories(folder);
  write_file(folder / (hash.finish().substr(0, kNameDigits) + ".json"),
             dump_json(Json{{"format_version", kVersion}, {"data", data}, {"schema", schema}, {"answers", answers}}));
}

ScoredAnswers ScoredAnswers::load(const fs::path& file) {
  const Fields fields(read_json(file), file.string());
  if (fields.count("format_version") > kVersion)
    throw InputError("{}: its format is newer than version {}. Use a newer finetune.", file.string(), kVersion);
  return {fields.get<std::string>("data"), fields.get<std::string>("schema"),
          fields.get<std::vector<Answer>>("answers")};
}

std::vector<PairedScore> pair_scores(const ScoredAnswers& first, const ScoredAnswers& second) {
  std::map<std::string_view, const NamedScores*> by_key;
  for (const ScoredAnswers::Answer& answer : second.answers)
    for (const std::string& key : answer.keys) by_key[key] = &answer.scores;
  std::vector<PairedScore> pairs;
  for (const std::string& name : first.names()) {
    Observations own;
    Observations others;
    Observations differences;
    for (const auto& [row, keys, scores] : first.answers) {
      const auto key = std::ranges::find_if(keys, [&](const std::string& one) { return by_key.contains(one); });
      if (key == keys.end() || !scores.contains(name) || !by_key[*key]->contains(name)) continue;
      const double other = by_key[*key]->at(name);
      own.add(row, scores.at(name));
      others.add(row, other);
      differences.add(row, other - scores.at(name));
    }
    if (!own.by_row.empty())
      pairs.push_back({name, std::llround(own.all.answers), own.mean(), others.mean(), p_value_of(differences)});
  }
  return pairs;
}

}  // namespace finetune
