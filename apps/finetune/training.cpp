#include "training.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "base/error.h"
#include "dist/launch/rank.h"
#include "dist/launch/signals.h"
#include "evaluate/evaluate.h"
#include "export/export.h"
#include "ranks.h"
#include "track/tracker.h"

namespace finetune {
namespace {

// The adapter is safe by now, so a failure here costs only a warning.
void show_answers(const TrainedRun& run, const Machine& machine, const World& world, BaseCache& bases) try {
  const int64_t count = run.config().trainer.sample_answers;
  // The run's other ranks now only wait, but a sweep's other workers may need their share of a device.
  const Placement alone(machine, {.local_rank = world.local_rank, .local_size = world.size > 1 ? 1 : world.local_size},
                        run.config().trainer);
  const ChosenRows rows = choose_rows(run, {RowChoice::Kind::HeldOut, count});
  const std::vector<Sample> samples = answer_rows(run, rows.examples, {count}, alone, bases);
  for (const Sample& sample : samples) log::info("{}", describe_sample(sample));
  record_evaluation(run, nullptr, samples);
} catch (const Error& error) {
  log::warning("there are no sample answers; `finetune evaluate --generate` can give them. The cause: {}",
               error.what());
}

void finish_run(const TrainRequest& request, const fs::path& directory, const World& world, BaseCache& bases) {
  const Config& config = request.config;
  if (config.adapter.merge_into_base) merge_in_place({directory, {}});
  if (config.trainer.sample_answers > 0 && !config.trainer.objective().reward_model() && stop_signal() == 0) {
    disarm_stop();
    show_answers({directory, {}}, request.machine, world, bases);
    log::info("\nTry it with: finetune predict --model_path {}", directory.string());
  }
}

}  // namespace

TrainResult train_and_finish(TrainRequest request, const Options& options, const World& world, BaseCache& bases) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  warn_if_gpu_is_unused(request.machine);
  std::optional<Tracker> tracker;
  if (options.mlflow) request.started = [&](const fs::path& run) { tracker.emplace(run, options.experiment_name); };
  TrainResult result = train(request, world, bases);
  if (world.rank != 0) return result;

  const StallTimeoutPause pause(world);
  if (result.complete) finish_run(request, result.summary["run_directory"].get<std::string>(), world, bases);
  if (tracker && (result.complete || result.exit_code == 0 || stop_signal() != 0))
    tracker->outcome = result.complete ? Tracker::Outcome::Finished : Tracker::Outcome::Interrupted;
  tracker.reset();
  return result;
}

}  // namespace finetune
