#include "evaluate/record.h"

#include "base/log.h"
#include "report/report.h"
#include "run/run_directory.h"

namespace finetune {
namespace {

constexpr size_t kMostRecordedSamples = 20;
constexpr size_t kMostRecordedWorst = 100;

// Generated answers take long, so their scores outlast a later evaluation of the loss alone.
OrderedJson keep_earlier(OrderedJson scores, const fs::path& file) {
  if (!fs::exists(file)) return scores;
  OrderedJson earlier = parse_ordered_json(read_file(file), file.string());
  if (scores.contains("answers")) {
    if (earlier.contains("highest_loss") && !scores.contains("highest_loss"))
      scores["highest_loss"] = earlier["highest_loss"];
    return scores;
  }
  for (const auto& [key, value] : scores.items()) {
    const bool of_variant = key == "base" || key == "parent" || key == "adapter";
    if (of_variant && earlier.contains(key)) {
      earlier[key].update(value);
    } else {
      earlier[key] = value;
    }
  }
  return earlier;
}

}  // namespace

void record_evaluation(const TrainedRun& run, OrderedJson scores, const std::vector<Sample>& samples,
                       const ScoredAnswers& scored) {
  const std::optional<fs::path> directory = run.directory();
  if (!directory || run.is_checkpoint()) return;
  const auto write = [&](const fs::path& file, OrderedJson content) {
    content["format_version"] = RunDirectory::kVersion;
    write_json(file, content);
  };
  for (const char* key : {"worst", "highest_loss"}) {
    if (scores.contains(key) && scores[key].size() > kMostRecordedWorst)
      scores[key].get_ref<OrderedJson::array_t&>().resize(kMostRecordedWorst);
  }
  OrderedJson shown = OrderedJson::array();
  for (const Sample& sample : std::span(samples).first(std::min(samples.size(), kMostRecordedSamples)))
    add_thumbnails(sample, shown.emplace_back(sample_to_json(sample)));
  try {
    const fs::path first = *directory / kFirstEvaluation;
    const std::string hash = scores.is_null() ? "" : scores["data_hash"];
    if (hash.empty() || !fs::exists(first) || read_json(first).value("data_hash", "") == hash) {
      if (!scores.is_null()) write(first, keep_earlier(scores, first));
      if (!samples.empty()) write(*directory / "samples.json", {{"samples", shown}});
    } else {
      if (!samples.empty()) scores["samples"] = shown;
      make_directories(*directory / kLaterEvaluations);
      const fs::path file = *directory / later_evaluation_file(hash);
      write(file, keep_earlier(scores, file));
    }
    if (!scored.answers.empty()) scored.save(*directory / kAnswerScores);
    write_run_report(*directory);
  } catch (const MachineError& error) {
    log::warning("the run's report is not updated: {}", error.what());
  }
}

}  // namespace finetune
