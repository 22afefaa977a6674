#include "track/comparison.h"

#include <span>

#include "config/dump.h"
#include "config/load.h"

namespace finetune {
namespace {

constexpr const char* kSubtitle = "From `finetune compare`.";

// Reads the config as a new one is read, so that a key that the stored config lacks has its default.
OrderedJson read_settings(const Json& stored) {
  OrderedJson config;
  try {
    config = config_to_json(check_config({.text = stored.dump(), .trained = true}).config);
  } catch (const ConfigError&) {
    config = stored;  // a file that the config names may be gone
  }
  OrderedJson settings = OrderedJson::object();
  for (const auto& [key, value] : flatten_settings(config)) settings[key] = value;
  return settings;
}

OrderedJson read_scores(const fs::path& run) {
  const Json summary = fs::exists(run / "summary.json") ? read_json(run / "summary.json") : Json::object();
  OrderedJson scores = {{"status", summary.value("status", "unfinished")}};
  for (const auto& [name, value] : scores_of(summary))
    scores[name] = name == "updates" ? OrderedJson(summary[name]) : OrderedJson(value);
  if (!fs::exists(run / "evaluation.json")) return scores;
  const Json evaluation = read_json(run / "evaluation.json");
  const Json own = evaluation.value("adapter", Json::object());
  scores["evaluate_data"] = evaluation.value("data", Json());
  scores["evaluate_rows"] = evaluation.value("rows", Json());
  if (evaluation.contains("schema")) scores["evaluate_schema"] = evaluation["schema"];
  for (const auto& [name, value] : own.items()) {
    if (value.is_number()) scores["evaluate_" + name] = value;
  }
  return scores;
}

}  // namespace

RunComparison::RunComparison(const std::vector<std::string>& paths) {
  std::vector<std::string> all;
  for (const std::string& path : paths) std::ranges::copy(runs_in(path), std::back_inserter(all));
  if (all.size() < 2)
    throw ConfigError("compare needs two or more runs, or a sweep, as in `finetune compare results/*`.");
  for (const std::string& path : all) {
    if (!fs::exists(fs::path(path) / "description.json")) {
      throw InputError("{}: this is not a run: it has no description.json. Give the directories that training printed.",
                       path);
    }
    const Fields description(read_json(fs::path(path) / "description.json"), path + "/description.json");
    runs_.push_back({path, fs::canonical(path).filename(), description.get<Json>("held_out_hashes", Json()),
                     read_settings(description.get<Json>("config")), read_scores(path)});
  }
  const bool ambiguous =
      std::ranges::any_of(runs_, [&](const Run& run) { return std::ranges::count(runs_, run.name, &Run::name) > 1; });
  for (Run& run : runs_) run.name = ambiguous ? run.path.string() : run.name;

  pair_with_first();

  const std::vector<Run> whole = runs_;
  for (Run& run : runs_) {
    for (const auto& [key, value] : whole.front().settings.items()) {
      const auto agrees = [&](const Run& other) { return other.settings.value(key, OrderedJson()) == value; };
      if (std::ranges::all_of(whole, agrees)) run.settings.erase(key);
    }
  }
}

// Of the sets of rows that two runs have been scored on, takes the two that have the most answers in common.
void RunComparison::pair_with_first() {
  const auto load_all = [](const Run& run) {
    std::vector<ScoredAnswers> all;
    std::ranges::transform(answer_score_files(run.path), std::back_inserter(all), ScoredAnswers::load);
    std::ranges::stable_sort(all, {}, &ScoredAnswers::schema);
    return all;
  };
  const std::vector<ScoredAnswers> firsts = load_all(runs_.front());
  for (Run& run : std::span(runs_).subspan(1)) {
    for (const ScoredAnswers& own : load_all(run)) {
      for (const ScoredAnswers& first : firsts) {
        std::vector<PairedScore> paired =
            first.schema == own.schema ? pair_scores(first, own) : std::vector<PairedScore>();
        if (paired.empty() || (!run.paired.empty() && paired[0].answers <= run.paired[0].answers)) continue;
        run.paired = std::move(paired);
        run.paired_data = own.data + (own.schema.empty() ? "" : ", under a schema");
      }
    }
  }
}

std::vector<std::pair<std::string, TextRows>> RunComparison::differences() const {
  std::vector<std::pair<std::string, TextRows>> tables;
  const std::string& first = runs_.front().name;
  for (const Run& run : runs_) {
    if (run.paired.empty()) continue;
    TextRows rows = {{"score", "answers", first, run.name, "p-value", "verdict"}};
    for (const PairedScore& score : run.paired) {
      const std::string verdict =
          fmt::format("{} is better, by more than chance", score.second > score.first ? run.name : first);
      rows.push_back({score.name, show(score.answers), show(score.first), show(score.second),
                      fmt::format("{:.2g}", score.p_value), score.is_significant() ? verdict : "within chance"});
    }
    tables.emplace_back(fmt::format("{} against {}, on the same rows of {}", run.name, first, run.paired_data), rows);
  }
  return tables;
}

std::vector<std::string> RunComparison::unpaired() const {
  std::vector<std::string> names;
  for (const Run& run : std::span(runs_).subspan(1))
    if (run.paired.empty()) names.push_back(run.name);
  return names;
}

TextRows RunComparison::tabulate(const char* corner, OrderedJson Run::*part) const {
  TextRows rows = {{corner}};
  for (const Run& run : runs_) rows[0].push_back(run.name);
  OrderedJson all = OrderedJson::object();
  for (const Run& run : runs_) all.update(run.*part);
  for (const auto& [key, unused] : all.items()) {
    std::vector<std::string>& row = rows.emplace_back(1, key);
    for (const Run& run : runs_) {
      const OrderedJson value = (run.*part).value(key, OrderedJson());
      // Settings in full and on one line, since they may differ in any digit or space.
      row.push_back(part == &Run::settings && !value.is_null() ? dump_json(value) : show(value));
    }
  }
  return rows;
}

bool RunComparison::share_held_out_rows() const {
  return std::ranges::all_of(runs_, [&](const Run& run) {
    return run.held_out.is_null() || runs_[0].held_out.is_null() || run.held_out == runs_[0].held_out;
  });
}

OrderedJson RunComparison::to_json() const {
  OrderedJson runs = OrderedJson::array();
  OrderedJson differences = OrderedJson::array();
  for (const Run& run : runs_) {
    runs.push_back({{"run_directory", run.path.string()}, {"settings", run.settings}, {"scores", run.scores}});
    for (const PairedScore& score : run.paired) {
      differences.push_back({{"run_directory", run.path.string()},
                             {"data", run.paired_data},
                             {"score", score.name},
                             {"answers", score.answers},
                             {"difference", score.second - score.first},
                             {"p_value", score.p_value},
                             {"significant", score.is_significant()}});
    }
  }
  return {{"runs", runs}, {"differences", differences}, {"same_held_out_rows", share_held_out_rows()}};
}

void RunComparison::write_page(const fs::path& path) const {
  Page page(
      fmt::format("{} runs", runs_.size()),
      std::string(kSubtitle) +
          (share_held_out_rows() ? "" : " Their held-out rows or tokens differ, so those losses do not compare."));
  page.table(scores());
  for (const auto& [title, rows] : differences()) {
    page.heading(title);
    page.table(rows);
  }
  std::vector<std::pair<std::string, fs::path>> named;
  for (const Run& run : runs_) named.emplace_back(run.name, run.path);
  page.charts(overlaid_curves(named));
  page.heading("Settings that differ");
  page.table(settings());
  page.save(path);
}

bool RunComparison::is_page(const fs::path& path) {
  return fs::is_regular_file(path) && MappedFile(path).bytes().find(kSubtitle) != std::string::npos;
}

}  // namespace finetune
