#include "train.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "base/strings.h"
#include "commands.h"
#include "config_source.h"
#include "data/read/sources.h"
#include "dist/launcher.h"
#include "dist/rank.h"
#include "evaluate/record.h"
#include "export/export.h"
#include "ranks.h"
#include "run/run_directory.h"
#include "track/tracker.h"

namespace finetune {
namespace {

// Passes the run's folder from the launcher to its workers, so that the workers find the folder again after a restart.
constexpr const char* kDirectoryVariable = "FINETUNE_RUN_DIRECTORY";

// The adapter is saved by now, so a failure here costs only a warning.
void show_answers(const TrainedRun& run, const Machine& machine, const World& world, BaseCache& bases) try {
  const int64_t count = run.config().trainer.sample_answers;
  // The run's other ranks now only wait, but a sweep's other workers may need their share of a device.
  const Placement alone(machine, {.local_rank = world.local_rank, .local_size = world.size > 1 ? 1 : world.local_size},
                        run.config().trainer);
  const ChosenRows rows = run.choose_rows({RowChoice::Kind::HeldOut, count});
  const ModelText text = run.text();
  const Prompter prompter = prompter_of(run, text, rows.examples);
  std::vector<Sample> samples = samples_of(rows.examples, prompter, Turns::Last);
  answer_samples(run, prompter, samples, {count}, alone, bases);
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

int run_train(const Options& options) {
  const auto given = options.run_directory ? options.run_directory : environment(kDirectoryVariable);
  const std::string name = options.experiment_name.value_or("experiment") + "_" + options.model_name;
  TrainRequest request{.command = options.arguments,
                       .directory = given ? fs::path(*given) : fs::path(options.output_directory) / name,
                       .new_directory = !given,
                       .resume = options.resume,
                       .max_time = options.max_time,
                       .metrics_port = options.metrics_port};
  const auto body = [&](const World& world) {
    return with_device_errors([&] {
      BaseCache bases;
      const TrainResult result = train_and_finish(request, options, world, bases);
      if (options.json && world.rank == 0) fmt::print("{}\n", dump_json(result.summary));
      return result.exit_code;
    });
  };

  const std::optional<World> world = given_world(options.launch);
  const bool notes_shown = world && (world->rank > 0 || environment(kDirectoryVariable));
  const ConfigSource source = completed(options.config, Network::Allowed, given);
  request.config = notes_shown ? check_config(source).config : load_config(source);
  require_data(request.config);
  request.machine = Machine::survey(choose_device(options, request.config), options.gpus);
  if (world) return run_rank(*world, body);

  const Layout layout = plan_layout(options.launch, count_devices(request.machine));
  request.machine.require_room_for(layout.nproc);
  check_hardware(request.config, request.machine.hardware(layout.size()));
  spool_pipes(request.config);
  if (!layout.needs_launcher()) return run_rank(World{}, body);
  std::optional<NewDirectory> made;  // only rank 0 uses the folder
  if (!given && layout.node_rank == 0) request.directory = made.emplace(request.directory).path;
  return launch(layout, options.arguments, {{kDirectoryVariable, request.directory.string()}});
}

}  // namespace finetune
