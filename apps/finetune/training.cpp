#include "training.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "base/error.h"
#include "dist/launch/rank.h"
#include "dist/launch/signals.h"
#include "evaluate/evaluate.h"
#include "export/export.h"
#include "ranks.h"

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

}  // namespace

TrainResult train_and_finish(const TrainRequest& request, const World& world, BaseCache& bases) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  warn_if_gpu_is_unused(request.machine);
  TrainResult result = train(request, world, bases);
  if (world.rank != 0 || !result.complete) return result;

  const Config& config = request.config;
  const fs::path directory = result.summary["run_directory"].get<std::string>();
  const StallTimeoutPause pause(world);
  if (config.adapter.merge_into_base) merge_in_place({directory, {}});
  if (config.trainer.sample_answers > 0 && config.trainer.type != TrainerType::Reward && stop_signal() == 0) {
    disarm_stop();
    show_answers({directory, {}}, request.machine, world, bases);
    log::info("\nTry it with: finetune predict --model_path {}", directory.string());
  }
  return result;
}

}  // namespace finetune
