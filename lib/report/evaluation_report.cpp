// What `evaluate` has found, for the terminal and for the run's report.

#include "base/strings.h"
#include "config/traits.h"
#include "report/report.h"
#include "score/answer_scores.h"

namespace finetune {
namespace {

// The difference of two texts takes memory for every pair of their words.
constexpr size_t kMostComparedBytes = 3000;
constexpr size_t kMostPromptBytes = 600;

// A score with its 95% interval, if it has one.
std::string show_score(const Json& scores, const std::string& name) {
  const std::optional<double> value = find_score(scores, name);
  if (!value) return "-";
  const bool field = is_field_score(name);
  const Json interval = scores.value(field ? "field_intervals" : "intervals", Json::object())
                            .value(field ? name.substr(kFieldScore.size()) : name, Json());
  return interval.is_null() ? show(*value)
                            : fmt::format("{:<7} [{:.2f}, {:.2f}]", show(*value), interval[0].get<double>(),
                                          interval[1].get<double>());
}

// One of the worst rows, cut to a length that can be read.
struct WorstRow {
  explicit WorstRow(const Json& row)
      : place(fmt::format("{}, {} {}", fs::path(show(row["file"])).filename().string(), show(row["unit"]),
                          show(row["line"]))),
        prompt(trim(utf8_suffix(show(row["prompt"]), kMostPromptBytes))),
        expected(trim(show(row["expected"]))),
        response(trim(show(row["response"]))) {
    if (row["prompt"].get_ref<const std::string&>().size() > kMostPromptBytes) prompt.insert(0, "…");
    // Long texts are shown from a little before their first difference.
    const size_t common = std::ranges::mismatch(expected, response).in1 - expected.begin();
    const size_t skipped =
        common > kMostComparedBytes / 2 ? utf8_prefix(expected, common - kMostPromptBytes).size() : 0;
    for (std::string* text : {&expected, &response}) {
      const std::string_view rest = std::string_view(*text).substr(skipped);
      *text = fmt::format("{}{}{}", skipped > 0 ? "…" : "", utf8_prefix(rest, kMostComparedBytes),
                          rest.size() > kMostComparedBytes ? "…" : "");
    }
    const Json& scores = row["scores"];
    if (row.contains("loss")) faults.push_back("loss " + show(row["loss"]));
    if (scores.contains("reward")) faults.push_back("reward " + show(scores["reward"]));
    const bool parses = scores.value("json_valid", 1.0) == 1;
    if (!parses) faults.emplace_back("not JSON");
    for (const auto& [name, value] : scores.items())
      if (parses && is_field_score(name) && value == 0) faults.push_back("wrong " + name.substr(kFieldScore.size()));
    if (scores.value("tool_arguments_match", 1.0) == 0)
      faults.emplace_back(scores["tool_name_match"] == 0 ? "wrong tool" : "wrong arguments");
    if (faults.empty() && scores.contains("chrf")) faults.push_back("chrf " + show(scores["chrf"]));
  }

  std::string place;
  std::string prompt;
  std::string expected;
  std::string response;
  std::vector<std::string> faults;
};

std::string marked(const std::vector<Passage>& passages, const char* open, const char* close) {
  std::string text;
  for (const auto& [passage, differs] : passages)
    text += differs ? fmt::format("{}{}{}", open, passage, close) : std::string(passage);
  return text;
}

void add_worst(Page& page, const std::string& heading, const Json& rows) {
  if (rows.empty()) return;
  page.subheading(heading);
  for (const Json& entry : rows) {
    const WorstRow row(entry);
    page.difference(row.place, join(row.faults), row.prompt, find_difference(row.expected, row.response), entry);
  }
}

}  // namespace

TextRows score_table(const Json& evaluation) {
  std::vector<std::string> variants = {"base", "parent", "adapter"};
  std::erase_if(variants, [&](const std::string& name) { return name != "base" && !evaluation.contains(name); });
  const Json own = evaluation.value(variants.back(), Json::object());
  std::vector<std::string> names = {"loss", "perplexity", "token_accuracy"};
  names.insert(names.end(), kObjectiveMetrics.begin(), kObjectiveMetrics.end());
  const Json fields = own.value("fields", Json::object());
  for (const auto& field : fields.items()) names.push_back(std::string(kFieldScore) + field.key());

  TextRows rows = {{""}};
  rows[0].insert(rows[0].end(), variants.begin(), variants.end());
  const auto add = [&](const std::string& title, const std::function<std::string(const Json&)>& cell) {
    rows.push_back({title});
    for (const std::string& variant : variants) rows.back().push_back(cell(evaluation.value(variant, Json::object())));
  };
  const Json answers = evaluation.value("answers", Json());
  for (const std::string& name : names) {
    if (!find_score(own, name)) continue;
    const Json count = own.value("counts", Json::object()).value(name, answers);
    add(count == answers ? name : fmt::format("{} (on {})", name, show(count)),
        [&](const Json& scores) { return show_score(scores, name); });
  }
  const auto cut_short = [](const Json& scores) { return scores.value("answers_cut_short", Json()); };
  if (std::ranges::any_of(
          variants, [&](const std::string& name) { return cut_short(evaluation.value(name, Json::object())) > 0; }))
    add("answers cut short", [&](const Json& scores) { return show(cut_short(scores)); });
  const Json datasets = own.value("datasets", Json::object());
  for (const auto& dataset : datasets.items()) {
    add("loss on " + dataset.key(), [&](const Json& scores) {
      return show(scores.value("datasets", Json::object()).value(dataset.key(), Json()));
    });
  }
  return rows;
}

std::string labelled_lines(const std::vector<std::pair<std::string, std::string>>& labelled) {
  std::string text;
  for (const auto& [label, value] : labelled)
    text += fmt::format("\n{:>9}  {}", label, join(split(trim(value), '\n'), "\n           "));
  return text;
}

std::string describe_worst(const Json& rows) {
  std::string text;
  for (const Json& entry : rows) {
    const WorstRow row(entry);
    const auto [expected, response] = find_difference(row.expected, row.response);
    text += fmt::format("\n{}: {}{}\n", row.place, join(row.faults),
                        labelled_lines({{"prompt", row.prompt},
                                        {"expected", marked(expected, "[-", "-]")},
                                        {"response", marked(response, "{+", "+}")}}));
  }
  return printable(text);
}

void add_worst_rows(Page& page, const Json& evaluation) {
  add_worst(page, "The worst answers", evaluation.value("worst", Json()));
  add_worst(page, "The highest losses, where a wrong label may be the cause", evaluation.value("highest_loss", Json()));
}

}  // namespace finetune
