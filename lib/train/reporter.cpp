#include "train/reporter.h"

#include "base/strings.h"
#include "report/report.h"

namespace finetune {
namespace {

constexpr std::array kSplits = {"training", "validation", "test"};
constexpr double kSecondsBetweenGpuLines = 300;

// The scores that are worth a place on the terminal.
std::string headline(const Json& metrics) {
  std::vector<std::string> parts;
  for (const char* name : {"accuracy", "f1_macro", "preference_accuracy", "reward", "exact_match", "json_match",
                           "tool_arguments_match", "chrf"}) {
    if (metrics.value(name, Json()).is_number())
      parts.push_back(fmt::format("{} {:.3f}", name, metrics[name].get<double>()));
  }
  if (const double cut = metrics.value("truncated_share", 0.0); cut > 0)
    parts.push_back(fmt::format("{:.0f}% of answers cut at max_new_tokens", 100 * cut));
  if (const int64_t groups = metrics.value("groups_without_spread", 0); groups > 0)
    parts.push_back(fmt::format("{} groups without spread", groups));
  const Json datasets = metrics.value("datasets", Json::object());
  for (const auto& [name, loss] : datasets.items()) parts.push_back(fmt::format("{} {:.4f}", name, loss.get<double>()));
  return parts.empty() ? "" : fmt::format(" ({})", join(parts));
}

}  // namespace

Reporter::Reporter(const fs::path& run, const TrainingState& state, int64_t steps, MetricsServer* server)
    : path_(run / "metrics.jsonl"),
      metrics_(path_),
      progress_("training", steps, state.step),
      steps_(steps),
      server_(server) {
  if (std::cmp_greater(fs::file_size(path_), state.metrics_bytes)) fs::resize_file(path_, state.metrics_bytes);
  tensorboard_.emplace(run / "model" / "logs", read_metrics(run));
}

void Reporter::step(const StepReport& report) {
  const double rate = static_cast<double>(report.tokens) / report.seconds;
  append({{"event", "update"},
          {"update", report.step},
          {"epoch", report.epoch},
          {"loss", report.loss},
          {"grad_norm", report.grad_norm},
          {"learning_rate", report.learning_rate},
          {"tokens", report.tokens},
          {"computed_tokens", report.computed_tokens},
          {"tokens_per_s", rate}},
         report.metrics);
  progress_.update(report.step,
                   fmt::format("{}/{}  loss {:.4f}{}  {:.0f} tokens/s  {}", report.step, steps_, report.loss,
                               headline(report.metrics), rate, format_bytes(report.peak_memory)));
  gauge("finetune_updates", "Optimizer steps done.", static_cast<double>(report.step));
  gauge("finetune_loss", "The last step's loss.", report.loss);
  gauge("finetune_grad_norm", "The last step's gradient norm, before clipping.", report.grad_norm);
  gauge("finetune_learning_rate", "The last step's learning rate.", report.learning_rate);
  gauge("finetune_tokens_per_second", "Real tokens on all ranks, in the last step.", rate);
}

void Reporter::evaluation(const Evaluation& evaluation, bool measured, bool best) {
  std::vector<std::string> parts;
  for (const char* split : kSplits) {
    if (!evaluation.losses.contains(split)) continue;
    const double loss = evaluation.losses.at(split);
    const Json metrics = evaluation.metrics.contains(split) ? evaluation.metrics.at(split) : Json::object();
    parts.push_back(fmt::format("{} loss {:.4f}{}", split, loss, headline(metrics)));
    if (split == kSplits[0] && !measured) continue;
    append({{"event", "evaluation"}, {"update", evaluation.step}, {"split", split}, {"loss", loss}}, metrics);
    gauge("finetune_evaluation_loss", "The last evaluation's loss.", loss, {{"split", split}});
  }
  log::info("step {}: {}{}", evaluation.step, join(parts), best ? " (best so far)" : "");
}

void Reporter::gpus(int64_t step, const std::vector<GpuReading>& by_rank) {
  std::vector<std::string> parts;
  for (size_t rank = 0; rank < by_rank.size(); ++rank) {
    const auto [percent, used] = by_rank[rank];
    if (used < 0) continue;
    const MetricsServer::Labels labels = {{"rank", std::to_string(rank)}};
    append({{"event", "gpu"},
            {"update", step},
            {"rank", rank},
            {"utilization_percent", percent >= 0 ? OrderedJson(percent) : OrderedJson()},
            {"memory_bytes", used}});
    if (percent >= 0) gauge("finetune_gpu_utilization_percent", "Time that kernels ran.", percent, labels);
    gauge("finetune_gpu_memory_bytes", "GPU memory in use, by all processes.", static_cast<double>(used), labels);
    parts.push_back(
        fmt::format("rank {} {}{}", rank, percent >= 0 ? fmt::format("{}% ", percent) : "", format_bytes(used)));
  }
  if (parts.empty() || (since_gpus_logged_ && since_gpus_logged_->seconds() < kSecondsBetweenGpuLines)) return;
  since_gpus_logged_.emplace();
  log::info("GPUs: {}", join(parts));
}

int64_t Reporter::sync() {
  metrics_.sync();
  return static_cast<int64_t>(fs::file_size(path_));
}

void Reporter::append(OrderedJson event, const Json& metrics) {
  for (const auto& [name, value] : metrics.items())
    if (value.is_primitive() || name == "datasets" || name == "fields" || name == "sample") event[name] = value;
  event["time"] = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
  metrics_.append(dump_json(event) + "\n");
  tensorboard_->add(event);
}

void Reporter::gauge(const char* name, const char* help, double value, const MetricsServer::Labels& labels) {
  if (server_ != nullptr) server_->set(name, help, value, labels);
}

}  // namespace finetune
