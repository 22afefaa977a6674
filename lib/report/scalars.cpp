#include "report/scalars.h"

#include "report/run_report.h"

namespace finetune {
namespace {

// Those of the keys, and of the objectives' metrics, that are numbers in `record`.
Scalars numbers_in(const Json& record, const std::string& prefix, std::vector<const char*> keys) {
  keys.insert(keys.end(), kObjectiveMetrics.begin(), kObjectiveMetrics.end());
  Scalars scalars;
  for (const char* key : keys) {
    if (record.contains(key) && record[key].is_number()) scalars.emplace_back(prefix + key, record[key]);
  }
  return scalars;
}

}  // namespace

Scalars scalars_of(const Json& event) {
  const std::string kind = event.value("event", "");
  if (kind == "update") return numbers_in(event, "train/", {"loss", "grad_norm", "learning_rate", "tokens_per_s"});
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

}  // namespace finetune
