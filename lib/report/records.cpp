#include <unistd.h>

#include <bit>
#include <ctime>

#include "base/log.h"
#include "base/strings.h"
#include "report/report.h"

namespace finetune {
namespace {

constexpr size_t kHashDigits = 16;

std::vector<fs::path> files_named_by_hash(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder, absent)) {
    const std::string stem = entry.path().stem();
    if (entry.path().extension() == ".json" && stem.size() == kHashDigits &&
        stem.find_first_not_of("0123456789abcdef") == std::string::npos)
      files.push_back(entry);
  }
  std::ranges::sort(files);
  return files;
}

bool is_sweep(const fs::path& path) {
  std::error_code unreachable;
  return fs::exists(path / "sweep.json", unreachable);
}

Fields read_sweep_results(const fs::path& sweep) {
  const fs::path file = sweep / "hyperopt_statistics.json";
  if (fs::exists(file)) return {read_json(file), file.string()};
  throw InputError("{}: the sweep has not ended. Resume it, or name one of its trials.", sweep.string());
}

// The numbers that `record` has under `keys` and under the objectives' metrics.
Scalars numbers_in(const Json& record, const std::string& prefix, std::vector<const char*> keys) {
  keys.insert(keys.end(), kObjectiveMetrics.begin(), kObjectiveMetrics.end());
  Scalars scalars;
  for (const char* key : keys) {
    if (record.contains(key) && record[key].is_number()) scalars.emplace_back(prefix + key, record[key]);
  }
  return scalars;
}

// TensorBoard's event file is a series of TFRecords, each an Event message in Protocol Buffers' wire format.
constexpr const char* kFilePrefix = "events.out.tfevents.";

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

template <typename T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

std::string field(unsigned number, WireType type, const std::string& content) {
  return varint((number << 3U) | type) + (type == kBytes ? varint(content.size()) : "") + content;
}

// CRC-32C, rotated and offset as TFRecords have it.
std::string checksum(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0x82F63B78U);
  }
  return raw<uint32_t>(std::rotr(~crc, 15) + 0xA282EAD8U);
}

std::string record(double time, const std::string& fields) {
  const std::string event = field(1, kFixed64, raw(time)) + fields;
  const std::string length = raw<uint64_t>(event.size());
  return length + checksum(length) + event + checksum(event);
}

std::string record_of(const Json& event) {
  std::string summary;
  for (const auto& [name, value] : scalars_of(event))
    summary += field(1, kBytes, field(1, kBytes, name) + field(2, kFixed32, raw(static_cast<float>(value))));
  return record(event.value("time", 0.0),
                field(2, kVarint, varint(event["update"].get<uint64_t>())) + field(5, kBytes, summary));
}

fs::path fresh_file(const fs::path& folder) {
  make_directories(folder);
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (entry.path().filename().string().starts_with(kFilePrefix)) fs::remove(entry.path());
  }
  return folder / fmt::format("{}{}.{}", kFilePrefix, std::time(nullptr), getpid());
}

}  // namespace

std::vector<Json> read_metrics(const fs::path& run) {
  std::vector<Json> events;
  if (!fs::exists(run / "metrics.jsonl")) return events;
  for (const std::string& line : split(read_file(run / "metrics.jsonl"), '\n')) {
    Json event = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (event.contains("event") && event.contains("update")) events.push_back(std::move(event));
  }
  return events;
}

fs::path later_evaluation_file(std::string_view data_hash) {
  return fs::path(kLaterEvaluations) / (std::string(data_hash.substr(0, kHashDigits)) + ".json");
}

std::vector<fs::path> evaluation_files(const fs::path& run) {
  std::vector<fs::path> files = files_named_by_hash(run / kLaterEvaluations);
  if (fs::exists(run / kFirstEvaluation)) files.insert(files.begin(), run / kFirstEvaluation);
  return files;
}

std::vector<fs::path> answer_score_files(const fs::path& run) { return files_named_by_hash(run / kAnswerScores); }

std::vector<fs::path> runs_in(const fs::path& path) {
  if (!is_sweep(path)) return {path};
  std::vector<fs::path> runs;
  const Fields results = read_sweep_results(path);
  for (const Json& result : results.get<std::vector<Json>>("hyperopt_results")) {
    const Fields summary = Fields(result, results.source()).object("summary");
    const auto status = summary.get<std::string>("status");
    if (status == "finished" || status == "stopped_early")
      runs.push_back(path / fmt::format("trial_{}", summary.get<int64_t>("trial")));
  }
  return runs;
}

fs::path best_run_in(const fs::path& path) {
  if (!is_sweep(path)) return path;
  const std::vector<fs::path> runs = runs_in(path);
  if (runs.empty() || !read_sweep_results(path).object("hyperopt_config").get<bool>("ranked", true))
    throw InputError("{0}: the sweep has no best trial. Name one of its trials, as in {0}/trial_0.", path.string());
  log::note("{} is a sweep, and its best trial is {}.", path.string(), runs.front().filename().string());
  return runs.front();
}

Scalars scalars_of(const Json& event) {
  const std::string kind = event.value("event", "");
  if (kind == "update")
    return numbers_in(
        event, "train/",
        {"loss", "grad_norm", "learning_rate", "tokens_per_s", "expert_imbalance", "idle_experts", "router_aux_loss"});
  if (kind == "evaluation") return numbers_in(event, event.value("split", "") + "/", {"loss"});
  if (kind == "gpu")
    return numbers_in(event, "gpu" + event["rank"].dump() + "/", {"utilization_percent", "memory_bytes"});
  return {};
}

Scalars scores_of(const Json& summary) {
  Scalars scores = numbers_in(
      summary, "", {"updates", "train_loss", "validation_loss", "test_loss", "tokens_per_s", "peak_memory_gib"});
  for (const std::string split : {"validation", "test"}) {
    std::ranges::move(numbers_in(summary.value(split + "_metrics", Json()), split + "_", {}),
                      std::back_inserter(scores));
  }
  return scores;
}

std::vector<std::pair<std::string, OrderedJson>> flatten_settings(const OrderedJson& config,
                                                                  const std::string& section) {
  const bool opens = config.is_object() || (config.is_array() && !config.empty() && config[0].is_object());
  if (!opens) return {{section, config}};
  std::vector<std::pair<std::string, OrderedJson>> settings;
  for (const auto& [name, value] : config.items()) {
    std::ranges::move(flatten_settings(value, section.empty() ? name : fmt::format("{}.{}", section, name)),
                      std::back_inserter(settings));
  }
  return settings;
}

TensorBoardLog::TensorBoardLog(const fs::path& folder, const std::vector<Json>& events) : file_(fresh_file(folder)) {
  std::string records = record(static_cast<double>(std::time(nullptr)), field(3, kBytes, "brain.Event:2"));
  for (const Json& event : events) records += record_of(event);
  file_.append(records);
}

void TensorBoardLog::add(const Json& event) { file_.append(record_of(event)); }

}  // namespace finetune
