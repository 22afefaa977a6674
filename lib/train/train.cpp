// A run from start to finish. `train`, at the end of this file, calls the stages in the order in which they appear.

#include "train/train.h"

#include <ATen/ops/empty.h>

#include "base/log.h"
#include "base/strings.h"
#include "config/dump.h"
#include "dist/rank.h"
#include "engine/self_check.h"
#include "gguf/base.h"
#include "run/trained_run.h"
#include "simd/kernels.h"
#include "train/speed.h"
#include "train/trainer.h"

namespace finetune {
namespace {

constexpr int64_t kLinkTestBytes = 1 << 20;

// Checks that the ranks have the same settings, and that the settings suit the hardware.
Hardware agree_on_settings(const Config& config, const Placement& place) {
  const Hardware hardware = place.agreed_hardware();
  Config shared = config;
  shared.trainer.memory_limit.reset();  // the limit may differ from card to card
  const OrderedJson all = config_to_json(shared);
  std::map<std::string, std::string> values;
  for (const OrderedJson& part : {result_settings(config), all["trainer"], all["backend"]})
    for (const auto& [key, value] : part.items()) values[key] = dump_json(value);
  require_agreement(*place.group, values, ExitCode::BadConfig);
  check_hardware(config, hardware);
  return hardware;
}

// A new or a resumed run. Only rank 0 has the files, so machines need not share a file system.
struct OpenRun {
  Config config;
  TrainingState state;
  std::unique_ptr<NewDirectory> made;     // on rank 0, unless the user chose the folder
  std::optional<RunDirectory> directory;  // on rank 0
  std::optional<Checkpoint> checkpoint;   // on rank 0, if the run resumes
};

OpenRun open_run(const TrainRequest& request, const World& world, Group& group) {
  OpenRun run{request.config};
  Config& config = run.config;
  std::string kept_template;
  if (world.rank == 0) {
    const bool resume = request.resume || world.restart_count > 0;
    if (request.new_directory) run.made = std::make_unique<NewDirectory>(request.directory);
    const RunDirectory& directory =
        run.directory.emplace(run.made ? run.made->path : request.directory, resume, config.adapter.merge_into_base);
    if (resume) run.checkpoint = directory.resume_point();
    if (run.checkpoint)
      kept_template = RunDirectory::kept_template(directory.model(), directory.adapter()).value_or("");
    run.state = run.checkpoint ? run.checkpoint->state
                               : TrainingState{{.settings = result_settings(config), .date = std::time(nullptr)},
                                               resolve_global_batch(config, world.size)};
  }
  run.state = state_from_json(group.broadcast(state_to_json(run.state)));
  kept_template = group.broadcast(kept_template);

  replace_defaults(config, run.state.identity.former_defaults);
  std::optional<ChatConfig>& chat = config.prompt.chat;
  if (chat && chat->template_file && !fs::exists(*chat->template_file) && fs::exists(kept_template)) {
    log::note("{} is gone, so the run's copy of it is used.", *chat->template_file);
    chat->template_file = kept_template;
  }
  if (const auto changes = changed_settings(run.state.identity.settings, config); !changes.empty()) {
    throw ConfigError("cannot resume, as these settings change the result:\n  {}\nRestore them, or start a new run.",
                      join(changes, "\n  "));
  }
  return run;
}

TrainingHistory share_history(const OpenRun& run, Group& group) {
  TrainingHistory own;
  if (run.directory)
    own = read_history(run.config, run.checkpoint ? std::optional(run.directory->model()) : std::nullopt);
  return {TrainedRows::parse(group.broadcast(own.rows.serialize()), "rank 0"), group.broadcast(own.taught_tokens)};
}

// Rank 0 fetches first, which settles the commit. The cache's locks let each machine download a file only once.
LocalModel fetch_together(const Config& config, ModelFiles files, const std::string& known_commit, Group& group) {
  const auto fetch = [&](const std::string& commit) {
    return fetch_base(config.base_model, files, commit.empty() ? std::nullopt : std::optional(commit));
  };
  const auto commit = group.broadcast<std::string>(group.rank() == 0 ? fetch(known_commit).commit.value_or("") : "");
  return {fetch(commit).folder, commit};
}

// A model that is stored quantised needs its weights now, since only the tensors show their layout.
LocalModel fetch_description(const Config& config, const std::string& known_commit, Group& group) {
  const LocalModel model = fetch_together(config, ModelFiles::Description, known_commit, group);
  const bool quantised = read_architecture(model.folder, config.model_parameters).comes_quantised();
  return quantised ? fetch_together(config, ModelFiles::All, *model.commit, group) : model;
}

// All ranks must have the same data, and a resumed run must have the data that it began with.
DataIdentity check_data(const Splits& splits, const Identity& before, Group& group) {
  DataIdentity now = identify(splits);
  require_agreement(group, {{"the data", now.tokens}}, ExitCode::BadInput);
  if (const auto change = find_change(before.data, before.date, splits))
    throw InputError("cannot resume: {} since the run began. Restore the data, or start a new run.", *change);
  if (!before.data.tokens.empty() && before.data.tokens != now.tokens)
    log::warning("the files are unchanged, but this release makes other tokens of them. The run uses the new tokens.");
  return now;
}

void check_steps_left(const TrainerConfig& trainer, const Schedule& schedule, int64_t done) {
  if (done <= schedule.steps()) return;
  const char* key = trainer.train_steps ? "train_steps" : "epochs";
  throw ConfigError("cannot resume: the run has made {} steps, and the config now asks for {}. Raise trainer.{}.", done,
                    schedule.steps(), trainer.max_updates ? "max_updates" : key);
}

void announce(const Job& job, const Schedule& schedule, int64_t done, const Plan& plan, const std::string& devices) {
  const Config& config = job.config;
  const Architecture& model = job.setup.architecture;
  log::info("model: {} ({}, {} layers, {}); {} adapter parameters", config.base_model, model.family, model.depth(),
            job.setup.describe_base(), job.adapter.layout.size());
  log::info("device: {}; {}; backend {}", devices, name_of(job.setup.precision()), name_of(config.backend.type));
  if (!job.hardware.gpu && config.trainer.precision == Precision::Auto && simd::has_bfloat16_matmul())
    log::note("this processor multiplies in bfloat16, so `trainer.precision: bfloat16` would train faster.");
  log::info("data: {} training, {} validation and {} test rows", job.splits.training.count_rows(),
            job.splits.validation.count_rows(), job.splits.test.count_rows());
  job.report_pictures();
  if (!config.datasets.empty()) log::info("mixture: by the datasets' weights, an epoch has {} rows", job.epochs.size());
  log::info("schedule: {} steps of {} rows, over all ranks; an evaluation and a checkpoint every {} steps{}",
            schedule.steps(), schedule.size().rows, schedule.interval(),
            done > 0 ? fmt::format("; resuming after step {}", done) : "");
  schedule.note_surprises();
  log::info("{}", describe_plan(plan));
  if (!config.trainer.samples_answers())
    return log::info("{}", job.forecast_sharing(schedule.size(), plan).description);
  log::info("sampling: {} answers to each prompt, of up to {} tokens; each batch serves {} steps",
            config.trainer.answers_per_prompt(), config.generation.max_new_tokens.value(), config.trainer.iterations());
}

// Like check_data, for the weights. Returns their hash.
std::string check_weights(const WeightFiles& files, const Identity& before, Group& group) {
  std::string hash = files.fingerprint();
  require_agreement(group, {{"the model", hash}}, ExitCode::BadInput);
  if (before.model.empty() || before.model == hash) return hash;
  throw InputError("cannot resume: the model has changed since the run began. Use the same model, or start a new run.");
}

// This rank's part of the model, with memory for its frozen weights. A defined `loaded` holds those weights already.
std::unique_ptr<Model> allocate_model(const Job& job, const ModelSetup& setup, const Stage& stage,
                                      const Placement& place, const BaseBytes& loaded) {
  place.group->barrier();  // has no timeout, and rank 0 may take long to initialise the adapter
  if (place.device.is_cuda()) {
    ops::reset_gpu_memory(place.device);
    ops::limit_gpu_memory(place.device, stage.limit);
  }
  return std::make_unique<Model>(setup, job.adapter.layout, place.device, stage.budget.model, &place.replica(), loaded);
}

// Takes all the memory that training will need, and checks a layer's kernels on the device.
void warm_up(const Job& job, const Plan& plan, const Placement& place, Model& model) {
  const Stage& stage = plan.stage_of(place.world.rank);
  place.group->barrier();
  model.prepare(stage.budget.in_flight);
  // This block is freed at once, but stays in the allocator's cache to serve the libraries' temporaries.
  if (place.device.is_cuda()) at::empty({stage.budget.library}, at::device(place.device).dtype(at::kByte));
  check_layer(place, job.config.trainer, model, job.adapter.layout, /*generates=*/plan.cache.sequences > 0);
  arm_stop();
  place.group->barrier();
}

TrainResult conclude(Ending ending, const Trainer& trainer, const Model& model, const Placement& place,
                     const std::optional<RunWriter>& writer) {
  const bool interrupted = ending == Ending::Interrupted;
  const std::vector<RankSummary> ranks =
      place.group->gather(RankSummary{place.device.str(), model.base_bytes().device.numel(),
                                      ops::peak_memory(place.device), trainer.agreed_hash(trainer.kept_adapter())});
  const int signal = interrupted ? std::ranges::max(place.group->gather(stop_signal())) : 0;
  TrainResult result{.exit_code = signal != 0 ? exit_code_for_signal(signal) : 0, .complete = !interrupted};
  if (!writer) return result;
  const char* status = ending == Ending::Finished ? "finished" : "stopped_early";
  if (interrupted) status = signal != 0 ? "signal" : "max_time";
  result.summary = writer->write_summary(trainer.state(), status, ranks);
  if (interrupted) {
    log::info("stopped by {}. To go on, add: --resume --run_directory {}",
              signal != 0 ? signal_name(signal) : "--max_time", writer->directory().path().string());
  }
  return result;
}

}  // namespace

TrainResult train(const TrainRequest& request, const World& world, BaseCache& bases) {
  // 1. Connect the ranks.
  Placement place(request.machine, world, request.config.trainer);
  Group& group = *place.group;
  const auto metrics =
      world.rank == 0 && request.metrics_port ? std::make_unique<MetricsServer>(*request.metrics_port) : nullptr;
  time_all_reduce(group, place.device, kLinkTestBytes);
  std::optional<StallTimeoutPause> pause(world);  // ranks download, tokenise and load at their own pace
  const Hardware hardware = agree_on_settings(request.config, place);
  const Mesh mesh = request.config.backend.mesh(world.size);
  place.form_replicas(request.config.backend.replicas);

  // 2. Open the run's directory, and its checkpoint if the run resumes.
  OpenRun run = open_run(request, world, group);
  const Config& config = run.config;
  TrainingState& state = run.state;
  TrainingHistory history = share_history(run, group);

  // 3. Read the model's description and the data.
  const LocalModel description = fetch_description(config, state.identity.commit, group);
  state.identity.commit = *description.commit;
  Job job(config, description.folder, hardware, state.identity.date, std::move(history.rows));
  state.identity.data = check_data(job.as_read, state.identity, group);
  job.taught = find_taught_tokens(job, history.taught_tokens);
  job.report_rows_left_out(/*begun=*/!state.is_new());

  // 4. Plan the memory. A run that cannot fit is refused here, before its weights are downloaded.
  job.pictures.tower_stays = group.any(job.pictures.tower_stays);
  const std::optional<double> gather_rate = place.open_links(mesh);
  choose_attention(place, config.trainer, job.setup);
  const std::vector<int64_t> limits = place.memory_limits(config.trainer, bases.size());
  const bool shares_gpu = world.size == 1 && place.machine.ranks_to_a_device(world) > 1;
  const std::vector<Host> hosts = place.hosts(bases.size_on_host());
  Plan plan = job.plan(state.size, limits, hosts, gather_rate, shares_gpu);
  const Schedule schedule = job.schedule(state.size);
  check_steps_left(config.trainer, schedule, state.step);
  announce(job, schedule, state.step, plan, request.machine.describe(world.size));
  const std::string device = device_name(request.machine);
  const auto is_device = [&](const std::string& name) { return name == device; };
  if (const auto duration = state.step == 0 ? forecast_duration(job, plan, state.size, is_device) : std::nullopt)
    log::info("{}", duration->description);

  // 5. Fetch the weights, which may change the setup or show untrained tokens. Either needs a new plan.
  const WeightFiles files(fetch_together(config, ModelFiles::All, state.identity.commit, group).folder);
  state.identity.model = check_weights(files, state.identity, group);
  const bool changed = follow_files(job.setup, files);
  if (state.is_new()) state.untrained_tokens = find_untrained_tokens(job, files);
  job.adapter.train_tokens(state.untrained_tokens, job.setup.architecture);
  if (changed || !state.untrained_tokens.empty()) plan = job.plan(state.size, limits, hosts, gather_rate, shares_gpu);

  // 6. Run the vision tower. Initialise or restore the adapter, and then load the base: PiSSA and LoftQ subtract a part
  // from the base.
  const Stage& stage = plan.stage_of(world.rank);
  ModelSetup setup = stage.setup;
  setup.shard = mesh.shard_of(world.rank);
  const BaseBytes loaded = bases.take(files, setup, job.adapter.layout, job.adapter.removes());
  setup.picture_features = job.prepare_features(files, place);
  InitialAdapter initial;
  if (run.directory && !run.checkpoint)
    initial = initialise_adapter(job.adapter, files, setup, place.device, config.random_seed);
  const std::unique_ptr<Model> model = allocate_model(job, setup, stage, place, loaded);
  std::optional<RunWriter> writer;
  if (run.directory) writer.emplace(*run.directory, job, plan, state.step);
  Trainer trainer(job, plan, *model, place, state, [&] {
    return stop_signal() != 0 || (request.max_time && request.clock.seconds() >= *request.max_time);
  });
  trainer.restore(std::exchange(run.checkpoint, {}), std::exchange(initial, {}));
  if (!loaded.defined()) model->load(files, trainer.removed());
  bases.keep(*model);
  if (!job.changes_base() && trainer.removed().defined()) job.adapter.absorb(trainer.removed());

  // 7. Write the run's first files, and warm up.
  if (writer) writer->write_description(request.command, state, trainer.reference());
  if (writer && job.changes_base()) {
    writer->write_changed_base(files, place.device, trainer.removed());
    job.adapter.config["base_model_name_or_path"] = run.directory->changed_base().string();
    job.adapter.config.erase("revision");
  }
  warm_up(job, plan, place, *model);
  pause.reset();
  log::info("ready to train after {:.1f} s", request.clock.seconds());

  // 8. Train.
  std::optional<Reporter> reporter;
  if (writer) reporter.emplace(run.directory->path(), state, schedule.steps(), metrics.get());
  if (writer && request.started) request.started(run.directory->path());
  const Ending ending = trainer.run(writer ? &*writer : nullptr, reporter ? &*reporter : nullptr);
  reporter.reset();  // closes the progress bar
  if (writer && state.step == 0 && place.machine.ranks_to_a_device(world) == 1)
    record_speed(job, plan, state.size, device, trainer.state().step, trainer.state().seconds);
  return conclude(ending, trainer, *model, place, writer);
}

}  // namespace finetune
