#include "train/speed.h"

#include "base/log.h"
#include "base/sha256.h"
#include "base/strings.h"
#include "telemetry/socket.h"

namespace finetune {
namespace {

constexpr int64_t kFewestMeasuredSteps = 3;
constexpr double kMostSizeRatio = 4;   // a far smaller model keeps a device less busy
constexpr double kForwardShare = 0.5;  // with a frozen base, the backward pass costs as much as the forward pass

struct SpeedRecord {
  static constexpr int kVersion = 1;

  int format_version = kVersion;
  std::string device;
  Json conditions;
  double parameters = 0;  // active, in the layers
  double rate = 0;        // in one second, on one rank: parameters times tokens' worth of work
  double seconds = 0;     // for which the rate was measured
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SpeedRecord, format_version, device, conditions, parameters, rate, seconds)

fs::path speeds_folder() { return cache_directory() / "speeds"; }

// A damaged record costs only a forecast.
std::optional<SpeedRecord> read_speed(const fs::path& file) try {
  const auto record = read_json(file).get<SpeedRecord>();
  return record.format_version == SpeedRecord::kVersion && record.rate > 0 ? std::optional(record) : std::nullopt;
} catch (const std::exception&) {
  return std::nullopt;
}

// What changes the speed in ways that the planner's arithmetic does not follow.
Json conditions_of(const Job& job, const Plan& plan) {
  const Config& config = job.config;
  Json conditions = {
      name_of(job.setup.precision()),
      job.setup.describe_base(),
      name_of(config.trainer.type),
      name_of(config.backend.mesh(job.hardware.ranks).replica_ranks() > 1 ? config.backend.type : BackendType::Local),
      config.trainer.plain_kernels,
      job.adapter.layout.style().dora,
      job.setup.architecture.experts().count > 0,
      job.setup.architecture.is_recurrent()};
  if (plan.streaming) conditions.push_back("streamed");  // the link's rate is only assumed
  return conditions;
}

double parameters_of(const Job& job) {
  return static_cast<double>(job.setup.architecture.active_parameters_in_layers());
}

// One rank's share of a training row.
double row_work(const Job& job, const GlobalBatch& size) {
  return parameters_of(job) * job.mean_row_cost(size) / job.hardware.ranks;
}

double step_work(const Job& job, const Plan& plan, const GlobalBatch& size) {
  const Schedule schedule = job.schedule(size);
  return row_work(job, size) * plan.relative_time * static_cast<double>(schedule.epoch_rows()) /
         static_cast<double>(schedule.steps_per_epoch());
}

double evaluation_work(const Job& job, const GlobalBatch& size) {
  const Schedule schedule = job.schedule(size);
  const TrainerConfig& trainer = job.config.trainer;
  int64_t rows = 0;
  for (const auto& [name, split] : job.named_splits()) {
    if (!trainer.skip_all_evaluation && (split != &job.training || trainer.evaluate_training_set))
      rows += schedule.evaluation_rows(split->examples().count_rows());
  }
  const int64_t evaluations = (schedule.steps() + schedule.interval() - 1) / schedule.interval();
  return kForwardShare * row_work(job, size) * static_cast<double>(rows * evaluations);
}

}  // namespace

std::string device_name(const Machine& machine) {
  if (!machine.gpus.empty()) return machine.describe(1);
  return fmt::format("{}, of {}", machine.describe(1), machine_name());
}

// The time to sample answers depends on their lengths, which no plan knows.
void record_speed(const Job& job, const Plan& plan, const GlobalBatch& size, const std::string& device, int64_t steps,
                  double seconds) try {
  if (steps < kFewestMeasuredSteps || job.config.trainer.samples_answers()) return;
  const SpeedRecord record{.device = device,
                           .conditions = conditions_of(job, plan),
                           .parameters = parameters_of(job),
                           .rate = step_work(job, plan, size) * static_cast<double>(steps) / seconds,
                           .seconds = seconds};
  const fs::path file =
      speeds_folder() / (sha256(Json{device, record.conditions, record.parameters}.dump()).substr(0, 32) + ".json");
  // A short run's first steps are slow, so its rate does not replace a far longer run's.
  if (const std::optional<SpeedRecord> known = read_speed(file); known && known->seconds > 10 * seconds) return;
  make_directories(speeds_folder());
  write_file(file, Json(record).dump());
} catch (const MachineError& error) {
  log::note("This run's speed is not recorded; FINETUNE_CACHE can name another folder. {}", error.what());
}

std::optional<DurationForecast> forecast_duration(const Job& job, const Plan& plan, const GlobalBatch& size,
                                                  const std::function<bool(const std::string&)>& matches) {
  const auto distance = [&](const SpeedRecord& record) {
    return std::abs(std::log(record.parameters / parameters_of(job)));
  };
  std::optional<SpeedRecord> nearest;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(speeds_folder(), absent)) {
    const std::optional<SpeedRecord> record = read_speed(entry);
    if (!record || !matches(record->device) || record->conditions != conditions_of(job, plan)) continue;
    if (distance(*record) <= (nearest ? distance(*nearest) : std::log(kMostSizeRatio))) nearest = record;
  }
  if (!nearest) return std::nullopt;
  const double steps = step_work(job, plan, size) * static_cast<double>(job.schedule(size).steps());
  const double seconds = (steps + evaluation_work(job, size)) / nearest->rate;
  return DurationForecast{
      seconds, fmt::format("likely duration: {}{}, estimated from an earlier run on {}", format_duration(seconds),
                           plan.cache.sequences > 0 ? " and the time to generate answers" : "", nearest->device)};
}

}  // namespace finetune
