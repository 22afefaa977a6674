#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "score/answer_scores.h"
#include "sweep/sweep.h"

namespace finetune {
namespace {

constexpr size_t kMostCurves = 8;

std::string loss_key(const std::string& split) { return split == "training" ? "train_loss" : split + "_loss"; }

Json field(const SweepResults::Trial& trial, const std::string& key) { return trial.line.value(key, OrderedJson()); }

// Whether two runs' scores compare, by their descriptions. A loss is a mean over labels; other scores are over rows.
bool score_alike(const Json& one, const Json& other, const std::string& split, const std::string& metric) {
  const auto same = [&](const std::string& path) {
    const Json::json_pointer pointer(path);
    return one.contains(pointer) && other.contains(pointer) && one[pointer] == other[pointer];
  };
  const bool of_labels = metric == "loss" || metric == "perplexity";
  if (of_labels && !same("/config/trainer/type")) return false;
  return same("/data_hash") || same("/held_out_hashes/" + split) ||
         same(fmt::format("/scored_hashes/{}/{}", split, of_labels ? "labels" : "rows"));
}

}  // namespace

OrderedJson SweepResults::line_of(const SearchSpace& space, const SweepDirectory& directory, size_t index) {
  const TrialFiles& files = directory.trials()[index];
  const std::optional<std::string> failure = files.failure();
  OrderedJson line =
      files.summary().value_or(OrderedJson{{"run_directory", files.run.string()}, {"status", "unfinished"}});
  if (failure) line.update({{"status", "failed"}, {"error", *failure}});
  line["trial"] = index;
  line["parameters"] = space.trials[index];
  return line;
}

SweepResults::SweepResults(const SearchSpace& space, const SweepDirectory& directory)
    : space_(space), directory_(directory) {
  for (size_t index = 0; index < space.trials.size(); ++index)
    trials_.push_back({index, line_of(space, directory, index)});
  const bool validated =
      std::ranges::any_of(trials_, [](const Trial& trial) { return field(trial, "validation_loss").is_number(); });
  split_ = space.split.value_or(validated ? "validation" : "training");
  Json first;
  for (Trial& trial : trials_) {
    const Json loss = field(trial, loss_key(split_));
    const Json others = field(trial, split_ + "_metrics");
    trial.score = find_score(others, space.metric);
    if (loss.is_number() && space.metric == "loss") trial.score = loss;
    if (loss.is_number() && space.metric == "perplexity") trial.score = std::exp(loss.get<double>());
    if (!trial.score) continue;
    const Json description = read_json(directory.trials()[trial.index].run / "description.json");
    if (first.is_null()) first = description;
    comparable_ = comparable_ && score_alike(first, description, split_, space.metric);
  }
  if (!comparable_) return;
  std::ranges::stable_sort(trials_, {}, [&](const Trial& trial) -> double {
    if (!trial.score) return INFINITY;
    return space.minimise ? *trial.score : -*trial.score;
  });
}

size_t SweepResults::count(const std::string& status) const {
  return std::ranges::count_if(trials_, [&](const Trial& trial) { return field(trial, "status") == status; });
}

TextRows SweepResults::table() const {
  std::vector<std::string> keys;
  for (const OrderedJson& parameters : space_.trials) {
    for (const auto& [key, value] : parameters.items()) {
      if (std::ranges::count(keys, key) == 0) keys.push_back(key);
    }
  }
  TextRows rows = {{"trial", split_ + " " + space_.metric}};
  rows[0].insert(rows[0].end(), keys.begin(), keys.end());
  rows[0].insert(rows[0].end(), {"tokens/s", "peak GiB", "status"});
  for (const Trial& trial : trials_) {
    std::vector<std::string>& row = rows.emplace_back();
    row = {directory_.trials()[trial.index].name, trial.score ? fmt::format("{:.5f}", *trial.score) : "-"};
    for (const std::string& key : keys) row.push_back(show(space_.trials[trial.index].value(key, OrderedJson())));
    for (const char* key : {"tokens_per_s", "peak_memory_gib", "status"}) row.push_back(show(field(trial, key)));
  }
  return rows;
}

void SweepResults::write() const {
  write_statistics();
  write_file(directory_.path() / "results.csv", format_csv(table()));
  const fs::path best = directory_.path() / "best_config.yaml";
  if (has_best()) write_file(best, read_file(directory_.trials()[trials_.front().index].config));
  if (!comparable_) fs::remove(best);  // it may date from when fewer trials had finished
  write_report();
}

void SweepResults::write_statistics() const {
  OrderedJson results = OrderedJson::array();
  for (const Trial& trial : trials_) {
    const fs::path statistics = directory_.trials()[trial.index].run / "training_statistics.json";
    results.push_back({{"parameters", trial.line["parameters"]},
                       {"metric_score", trial.score ? OrderedJson(*trial.score) : OrderedJson()},
                       {"training_stats", fs::exists(statistics) ? read_json(statistics) : Json()},
                       {"summary", trial.line}});
  }
  const OrderedJson goal = {{"goal", space_.minimise ? "minimize" : "maximize"},
                            {"metric", space_.metric},
                            {"split", split_},
                            {"ranked", has_best()}};
  write_json(directory_.path() / "hyperopt_statistics.json",
             {{"format_version", SweepDirectory::kVersion}, {"hyperopt_config", goal}, {"hyperopt_results", results}});
}

void SweepResults::write_report() const {
  std::vector<std::pair<std::string, fs::path>> best;
  std::vector<std::string> links;
  TextRows failures = {{"trial", "error"}};
  for (const Trial& trial : trials_) {
    const TrialFiles& files = directory_.trials()[trial.index];
    links.push_back(fs::exists(files.run / "report.html") ? files.name + "/report.html" : "");
    if (trial.line.contains("error")) failures.push_back({files.name, show(field(trial, "error"))});
    if (trial.score && links.size() <= kMostCurves) best.emplace_back(files.name, files.run);
  }
  Page page(directory_.path().filename(),
            fmt::format("A sweep of {} trials, {}. Each trial links to its own report.", trials_.size(),
                        comparable_ ? "the best first" : "not ranked, since their scores are over different tokens"));
  page.table(table(), links);
  page.heading(comparable_ ? "The best trials" : "The first trials");
  page.charts(overlaid_curves(best));
  if (failures.size() > 1) {
    page.heading("Failures");
    page.table(failures);
  }
  if (has_best()) {
    page.heading("The best config");
    page.code(read_file(directory_.path() / "best_config.yaml"));
  }
  page.save(directory_.path() / "report.html");
}

}  // namespace finetune
