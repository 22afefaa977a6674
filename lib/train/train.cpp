#include "train/train.h"

#include <ATen/ops/empty.h>

#include "base/log.h"
#include "config/names.h"
#include "dist/collective/checks.h"
#include "dist/launch/rank.h"
#include "dist/launch/signals.h"
#include "engine/self_check.h"
#include "simd/kernels.h"
#include "train/opening.h"
#include "train/run_files.h"
#include "train/sharing.h"
#include "train/untrained_tokens.h"

namespace finetune {
namespace {

constexpr int64_t kLinkTestBytes = 1 << 20;

void announce(const Job& job, const TrainingState& state, const Plan& plan, const std::string& devices) {
  const Config& config = job.config;
  const Architecture& model = job.setup.architecture;
  const Schedule schedule = job.schedule(state.size);
  if (state.update > schedule.updates()) {
    const char* key = config.trainer.train_steps ? "train_steps" : "epochs";
    throw ConfigError("cannot resume: the run has made {} updates, and the config now asks for {}. Raise trainer.{}.",
                      state.update, schedule.updates(), config.trainer.max_updates ? "max_updates" : key);
  }
  log::info("model: {} ({}, {} layers, {}); {} adapter parameters", config.base_model, model.family, model.depth(),
            describe_quantization(job.setup.quantization), job.adapter.layout.size());
  log::info("device: {}; {}; backend {}", devices, name_of(job.setup.precision()), name_of(config.backend.type));
  if (!job.hardware.gpu && config.trainer.precision == Precision::Auto && simd::has_bfloat16_matmul()) {
    log::note("this processor multiplies in bfloat16, so `trainer.precision: bfloat16` would train faster.");
  }
  log::info("data: {} training, {} validation and {} test rows", job.splits.training.count_rows(),
            job.splits.validation.count_rows(), job.splits.test.count_rows());
  if (!config.datasets.empty()) log::info("mixture: by the datasets' weights, an epoch has {} rows", job.epochs.size());
  log::info("schedule: {} updates of {} rows, over all ranks; an evaluation and a checkpoint every {} updates{}",
            schedule.updates(), state.size.rows, schedule.interval(),
            state.update > 0 ? fmt::format("; resuming after update {}", state.update) : "");
  schedule.note_surprises();
  log::info("{}", describe_plan(plan));
  if (config.trainer.samples_answers()) {
    return log::info("sampling: {} answers to each prompt, of up to {} tokens; each batch serves {} updates",
                     config.trainer.answers_per_prompt(), config.generation.max_new_tokens.value(),
                     config.trainer.iterations());
  }
  log::info("{}", forecast_sharing(job, state.size, plan).describe());
}

struct Planned {
  Plan plan;
  WeightFiles files;
};

// The plan comes first, so that a run that cannot fit is refused before its weights are downloaded.
Planned plan_and_fetch(Job& job, TrainingState& state, const TrainRequest& request, const Placement& place,
                       const BaseCache& bases) {
  const Config& config = job.config;
  const std::optional<double> gather_rate = place.open_links(config.backend.type);
  choose_attention(place, config.trainer, job.setup);
  const std::vector<int64_t> limits = place.memory_limits(config.trainer, bases.size());
  const bool shares_gpu = place.world.size == 1 && place.machine.ranks_to_a_device(place.world) > 1;
  const auto make_plan = [&] { return job.plan(state.size, limits, place.host_limit(), gather_rate, shares_gpu); };
  const Plan plan = make_plan();
  announce(job, state, plan, request.machine.describe(place.world.size));

  const WeightFiles files = fetch_weights(config, state.identity, *place.group);
  const bool untied = untie_head(job.setup, files);
  if (state.is_new()) state.untrained_tokens = find_untrained_tokens(job, files);
  job.adapter.train_tokens(state.untrained_tokens, job.setup.architecture);
  return {untied || !state.untrained_tokens.empty() ? make_plan() : plan, files};
}

// This rank's part of the model, with room for its frozen weights. `loaded` holds those already, if it is defined.
std::unique_ptr<Model> allocate_model(const Job& job, const ModelSetup& setup, const Stage& stage,
                                      const Placement& place, const Tensor& loaded) {
  place.group->barrier();  // where ranks may wait for as long as rank 0's initialisation takes
  if (place.device.is_cuda()) {
    ops::reset_gpu_memory(place.device);
    ops::limit_gpu_memory(place.device, stage.limit);
  }
  return std::make_unique<Model>(setup, job.adapter.layout, place.device, stage.budget.model, place.group.get(),
                                 loaded);
}

// Says in the adapter what base it fits, and on rank 0 writes the run's first files.
void record_start(Job& job, const OpenRun& run, const TrainRequest& request, const WeightFiles& files,
                  const Model& model, const Trainer& trainer) {
  const Tensor& removed = trainer.removed();
  if (!job.changes_base() && removed.defined()) job.adapter.absorb(removed);
  if (!run.directory) return;
  write_description(*run.directory, request, job, run.state, job.schedule(run.state.size).updates());
  if (const Tensor reference = trainer.reference(); reference.defined()) {
    job.adapter.save(run.directory->path() / "model" / RunDirectory::kReference, reference.cpu());
  }
  if (!job.changes_base()) return;
  job.adapter.config["base_model_name_or_path"] = run.directory->changed_base().string();
  job.adapter.config.erase("revision");
  write_changed_base(*run.directory, job, files, model.parameters().device(), removed);
}

// Takes all the memory that training will need, and tries a layer on the device.
void warm_up(const Job& job, const Plan& plan, const Placement& place, Model& model) {
  const Stage& stage = plan.stage_of(place.world.rank);
  place.group->barrier();
  model.prepare(stage.budget.slots);
  // Freed at once, it stays with the allocator, and the libraries' temporaries are cut from it.
  if (place.device.is_cuda()) at::empty({stage.budget.library}, at::device(place.device).dtype(at::kByte));
  check_layer(place, job.config.trainer, model, job.adapter.layout, /*generates=*/plan.cache.slots > 0);
  arm_stop();
  place.group->barrier();
}

TrainResult conclude(Ending ending, const OpenRun& run, const TrainingState& state, const Plan& plan,
                     const Placement& place, const RankSummary& own) {
  Group& group = *place.group;
  require_agreement(group, {{"the adapter", own.adapter_sha256}}, ExitCode::MachineFailed,
                    "A GPU or a link may be faulty. Resume from the last checkpoint.");
  const int signal =
      ending == Ending::Interrupted ? static_cast<int>(std::ranges::max(place.gather(stop_signal()))) : 0;
  RunOutcome outcome{ending == Ending::Finished ? "finished" : "stopped_early", run.state.update};
  if (ending == Ending::Interrupted) outcome.status = signal != 0 ? "signal" : "max_time";
  const std::vector<std::string> devices = group.all_gather_text(own.device);
  const std::vector<int64_t> weights = place.gather(own.weight_bytes);
  const std::vector<int64_t> peaks = place.gather(own.peak_memory);
  const std::vector<std::string> hashes = group.all_gather_text(own.adapter_sha256);
  for (int rank = 0; rank < group.size(); ++rank)
    outcome.ranks.push_back({devices[rank], weights[rank], peaks[rank], hashes[rank]});

  TrainResult result{.exit_code = signal != 0 ? exit_code_for_signal(signal) : 0,
                     .complete = ending != Ending::Interrupted};
  if (!run.directory) return result;
  if (ending == Ending::StoppedEarly) {
    log::info("stopping early: the validation {} no longer improves", run.config.trainer.validation_metric);
  }
  result.summary = write_summary(*run.directory, state, plan, outcome);
  if (ending == Ending::Interrupted) {
    log::info("stopped by {}. To go on, add: --resume --run_directory {}",
              signal != 0 ? signal_name(signal) : "--max_time", run.directory->path().string());
  }
  return result;
}

}  // namespace

TrainResult train(const TrainRequest& request, const World& world, BaseCache& bases) {
  const Placement place(request.machine, world, request.config.trainer);
  std::optional<MetricsServer> metrics;
  if (world.rank == 0 && request.metrics_port) metrics.emplace(*request.metrics_port);
  time_all_reduce(*place.group, place.device, kLinkTestBytes);
  std::optional<StallTimeoutPause> pause(world);  // downloading, tokenising and loading take each rank its own time

  // All that can refuse the run.
  const Hardware hardware = agree_on_settings(request.config, place);
  OpenRun run = open_or_resume(request, place);
  Identity& identity = run.state.identity;
  Job job(run.config, fetch_description(run.config, identity, *place.group), hardware, identity.date,
          earlier_rows(run, *place.group));
  check_data(job.as_read, identity, *place.group);
  job.taught = find_taught_tokens(run, job, *place.group);
  job.report_rows_left_out(/*begun=*/!run.state.is_new());
  const auto [plan, files] = plan_and_fetch(job, run.state, request, place, bases);

  // The adapter comes before the base, since PiSSA and LoftQ take a part out of that.
  const Stage& stage = plan.stage_of(world.rank);
  ModelSetup setup = stage.setup;
  if (setup.shards > 1) setup.shard = world.rank;
  const Tensor loaded = bases.take(files, setup, job.adapter.layout, job.adapter.removes());
  InitialAdapter initial;
  if (run.directory && !run.checkpoint)
    initial = initialise_adapter(job.adapter, files, setup, place.device, run.config.random_seed);
  const std::unique_ptr<Model> model = allocate_model(job, setup, stage, place, loaded);
  const auto interrupted = [&] {
    return stop_signal() != 0 || (request.max_time && request.clock.seconds() >= *request.max_time);
  };
  Trainer trainer(job, plan, *model, run.state, std::exchange(run.checkpoint, {}), std::exchange(initial, {}),
                  {place, run.directory ? &*run.directory : nullptr, metrics ? &*metrics : nullptr, interrupted,
                   run.directory ? keep_tokenizer(*run.directory, job) : nullptr, request.started});
  if (!loaded.defined()) model->load(files, trainer.removed());
  bases.keep(*model);
  record_start(job, run, request, files, *model, trainer);
  warm_up(job, plan, place, *model);
  pause.reset();

  log::info("ready to train after {:.1f} s", request.clock.seconds());
  const Ending ending = trainer.run();
  return conclude(ending, run, trainer.state(), plan, place,
                  {place.device.str(), model->base().bytes(), ops::peak_memory(place.device),
                   job.adapter.file_sha256(trainer.kept_adapter())});
}

}  // namespace finetune
