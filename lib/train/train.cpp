#include "train/train.h"

#include <ATen/ops/empty.h>

#include "base/log.h"
#include "base/strings.h"
#include "config/dump.h"
#include "config/names.h"
#include "dist/collective/checks.h"
#include "dist/launch/rank.h"
#include "dist/launch/signals.h"
#include "engine/self_check.h"
#include "hub/hub.h"
#include "text/tokenizer_files.h"
#include "train/corrections.h"
#include "train/run_files.h"
#include "train/untrained_tokens.h"

namespace finetune {
namespace {

constexpr int64_t kLinkTestBytes = 1 << 20;

// One rank's way from a request to a trained adapter. All that can refuse the run comes before the weights load.
class Run {
 public:
  Run(const TrainRequest& request, const World& world, BaseCache& bases)
      : request_(request),
        config_(request.config),
        world_(world),
        bases_(bases),
        place_(request.machine, world, config_.trainer),
        group_(*place_.group) {
    if (world.rank == 0 && request.metrics_port) metrics_.emplace(*request.metrics_port);
    time_all_reduce(group_, place_.device, kLinkTestBytes);
  }

  TrainResult complete() {
    std::optional<StallTimeoutPause> pause(world_);  // downloading, tokenising and loading take each rank its own time
    const Hardware hardware = agree_on_settings();
    open_state();
    Job job(config_, fetch_description(), hardware, state_.identity.date);
    check_data(job.splits);
    const std::optional<double> gather_rate = place_.open_links(config_.backend.type);
    choose_attention(place_, config_.trainer, job.setup);
    const std::vector<int64_t> limits = place_.memory_limits(config_.trainer, bases_.size());
    const auto plan_job = [&] { return job.plan(state_.size, limits, place_.host_limit(), gather_rate); };
    Plan plan = plan_job();
    const int64_t updates = announce(job, plan);
    const WeightFiles files(fetch(ModelFiles::All));
    check_model(files.fingerprint());
    const bool untied = untie_head(job.setup, files);
    if (untied) plan = plan_job();
    warn_of_corrections(state_, job, untied);
    state_.trained_under = TrainingState::kVersion;

    const Stage& stage = plan.stage_of(world_.rank);
    ModelSetup setup = stage.setup;
    if (setup.shards > 1) setup.shard = world_.rank;
    const Tensor loaded = bases_.take(files, setup, job.adapter.layout, job.adapter.removes());
    InitialAdapter start;
    if (directory_ && !checkpoint_)
      start = initialise_adapter(job.adapter, files, setup, place_.device, config_.random_seed);
    group_.barrier();  // where ranks may wait for as long as it takes

    if (place_.device.is_cuda()) {
      ops::reset_gpu_memory(place_.device);
      ops::limit_gpu_memory(place_.device, stage.limit);
    }
    Model model(setup, job.adapter.layout, place_.device, stage.budget.model, &group_, loaded);
    Trainer trainer(job, plan, model, state_, std::exchange(checkpoint_, {}), std::exchange(start, {}),
                    {place_, directory_ ? &*directory_ : nullptr, metrics_ ? &*metrics_ : nullptr,
                     [this] { return stop_signal() != 0 || out_of_time(); },
                     directory_ ? keep_tokenizer(*directory_, job) : nullptr});
    if (!loaded.defined()) model.load(files, trainer.removed());
    bases_.keep(model);
    settle_base(job, trainer.removed());
    if (directory_) {
      if (!job.adapter.layout.style().embedding)
        warn_of_untrained_tokens(model, job.training.examples(), files.folder());
      write_description(*directory_, request_, job, state_, updates);
      if (job.changes_base()) write_changed_base(*directory_, job, files, place_.device, trainer.removed());
    }
    group_.barrier();
    model.prepare(stage.budget.slots);
    // Freed at once, it stays with the allocator, and the libraries' temporaries are cut from it.
    if (place_.device.is_cuda()) at::empty({stage.budget.library}, at::device(place_.device).dtype(at::kByte));
    check_layer(place_, config_.trainer, model, job.adapter.layout);

    arm_stop();
    group_.barrier();
    pause.reset();
    log::info("ready to train after {:.1f} s", request_.clock.seconds());
    const Ending ending = trainer.run();
    return conclude(ending, trainer.state(), plan,
                    {place_.device.str(), model.base().bytes(), ops::peak_memory(place_.device),
                     job.adapter.file_sha256(trainer.kept_adapter())});
  }

 private:
  bool out_of_time() const { return request_.max_time && request_.clock.seconds() >= *request_.max_time; }

  Hardware agree_on_settings() {
    const Hardware hardware = place_.agreed_hardware();
    Config placeless = config_;
    placeless.trainer.memory_limit.reset();
    const OrderedJson all = config_to_json(placeless);
    std::map<std::string, std::string> values;
    for (const OrderedJson& part : {result_settings(config_), all["trainer"], all["backend"]}) {
      for (const auto& [key, value] : part.items()) values[key] = dump_json(value);
    }
    require_agreement(group_, values, ExitCode::BadConfig);
    check_hardware(config_, hardware);
    return hardware;
  }

  // Only rank 0 needs the run's files, so machines need not share a file system.
  void open_state() {
    if (world_.rank == 0) {
      const bool resume = request_.resume || world_.restart_count > 0;
      directory_.emplace(request_.choose_directory(), resume, config_.adapter.merge_into_base);
      if (resume) checkpoint_ = directory_->resume_point();
      state_ = checkpoint_
                   ? checkpoint_->state
                   : TrainingState{{.settings = result_settings(config_), .date = std::time(nullptr)},
                                   resolve_update_size(config_.trainer, count_replicas(config_.backend, world_.size))};
    }
    state_ = parse_state(group_.broadcast_text(world_.rank == 0 ? serialize(state_) : ""));
    correct_settings(state_, config_);
    replace_lost_template();
    if (const auto changes = changed_settings(state_.identity.settings, config_); !changes.empty()) {
      throw ConfigError("cannot resume, as these settings change the result:\n  {}\nRestore them, or start a new run.",
                        join(changes, "\n  "));
    }
  }

  void replace_lost_template() {
    std::optional<ChatConfig>& chat = config_.prompt.chat;
    if (!chat || !chat->template_file) return;
    const fs::path kept = group_.broadcast_text(checkpoint_ ? directory_->adapter() / kChatTemplateFile : "");
    if (fs::exists(*chat->template_file) || !fs::exists(kept)) return;
    log::note("{} is gone, so the run's copy of it is used.", *chat->template_file);
    chat->template_file = kept;
  }

  // Rank 0 settles the commit, and the cache's locks let each machine download a file once.
  fs::path fetch(ModelFiles files) {
    std::string& commit = state_.identity.commit;
    const auto fetch_pinned = [&] {
      return fetch_model(config_.base_model, files, commit.empty() ? std::nullopt : std::optional(commit));
    };
    if (world_.rank == 0) commit = fetch_pinned().commit.value_or("");
    commit = group_.broadcast_text(commit);
    return fetch_pinned().folder;
  }

  // How quantised files are laid out shows only in their tensors, which the plan therefore needs.
  fs::path fetch_description() {
    const fs::path folder = fetch(ModelFiles::Description);
    return read_architecture(folder, config_.model_parameters).stored_quantization ? fetch(ModelFiles::All) : folder;
  }

  // Says in the adapter what base it fits.
  void settle_base(Job& job, const Tensor& removed) const {
    if (!job.changes_base()) {
      if (removed.defined()) job.adapter.absorb(removed);
    } else if (directory_) {
      job.adapter.config["base_model_name_or_path"] = directory_->changed_base().string();
      job.adapter.config.erase("revision");
    }
  }

  void check_data(const Splits& splits) {
    const DataIdentity now = identify(splits);
    require_agreement(group_, {{"the data", now.tokens}}, ExitCode::BadInput);
    if (const auto change = find_change(state_.identity.data, now, splits.provenance.corrections)) {
      if (!change->by_program) {
        throw InputError("cannot resume: {} since the run began. Restore it, or start a new run.", change->cause);
      }
      log::warning("resuming with other tokens than the run began with: {}.", change->cause);
    }
    state_.identity.data = now;
  }

  void check_model(const std::string& hash) {
    require_agreement(group_, {{"the model", hash}}, ExitCode::BadInput);
    if (std::string& recorded = state_.identity.model; recorded.empty() || recorded == hash) {
      recorded = hash;
      return;
    }
    throw InputError(
        "cannot resume: the model has changed since the run began. Give it the same model, or start a new run.");
  }

  int64_t announce(const Job& job, const Plan& plan) const {
    const Architecture& model = job.setup.architecture;
    const Schedule schedule(config_.trainer, state_.size, job.training.examples().size(), config_.random_seed);
    if (state_.update > schedule.updates()) {
      const char* key = config_.trainer.train_steps ? "train_steps" : "epochs";
      throw ConfigError("cannot resume: the run has made {} updates, and the config now asks for {}. Raise trainer.{}.",
                        state_.update, schedule.updates(), config_.trainer.max_updates ? "max_updates" : key);
    }
    log::info("model: {} ({}, {} layers, {}); {} adapter parameters", config_.base_model, model.family, model.depth(),
              describe_quantization(job.setup.quantization), job.adapter.layout.size());
    log::info("device: {}; {}; backend {}", request_.machine.describe(world_.size), name_of(job.setup.precision()),
              name_of(config_.backend.type));
    log::info("data: {} training, {} validation and {} test rows{}", job.training.examples().size(),
              job.validation.examples().size(), job.test.examples().size(),
              job.training.shared_prefix() > 0
                  ? fmt::format("; a prefix of {} tokens is shared", job.training.shared_prefix())
                  : "");
    log::info("schedule: {} updates of {} rows; a checkpoint every {}{}", schedule.updates(), state_.size.rows,
              schedule.interval(), state_.update > 0 ? fmt::format("; resuming after update {}", state_.update) : "");
    schedule.note_surprises();
    log::info("{}", describe_plan(plan));
    return schedule.updates();
  }

  TrainResult conclude(Ending ending, const TrainingState& state, const Plan& plan, const RankSummary& own) {
    require_agreement(group_, {{"the adapter", own.adapter_sha256}}, ExitCode::MachineFailed,
                      "A GPU or a link may be faulty. Resume from the last checkpoint.");
    const int signal =
        ending == Ending::Interrupted ? static_cast<int>(std::ranges::max(place_.gather(stop_signal()))) : 0;
    RunOutcome outcome{ending == Ending::Finished ? "finished" : "stopped_early", state_.update};
    if (ending == Ending::Interrupted) outcome.status = signal != 0 ? "signal" : "max_time";
    const std::vector<std::string> devices = group_.all_gather_text(own.device);
    const std::vector<int64_t> weights = place_.gather(own.weight_bytes);
    const std::vector<int64_t> peaks = place_.gather(own.peak_memory);
    const std::vector<std::string> hashes = group_.all_gather_text(own.adapter_sha256);
    for (int rank = 0; rank < world_.size; ++rank)
      outcome.ranks.push_back({devices[rank], weights[rank], peaks[rank], hashes[rank]});

    TrainResult result{.exit_code = signal != 0 ? exit_code_for_signal(signal) : 0,
                       .complete = ending != Ending::Interrupted};
    if (!directory_) return result;
    if (ending == Ending::StoppedEarly) log::info("stopping early: the validation loss no longer falls");
    result.summary = write_summary(*directory_, state, plan, outcome);
    if (ending == Ending::Interrupted) {
      log::info("stopped by {}. To go on, add: --resume --run_directory {}",
                signal != 0 ? signal_name(signal) : "--max_time", directory_->path().string());
    }
    return result;
  }

  const TrainRequest& request_;
  Config config_;
  const World& world_;
  BaseCache& bases_;
  Placement place_;
  Group& group_;
  TrainingState state_;  // as at the start
  // On rank 0.
  std::optional<MetricsServer> metrics_;
  std::optional<RunDirectory> directory_;
  std::optional<Checkpoint> checkpoint_;
};

}  // namespace

TrainResult train(const TrainRequest& request, const World& world, BaseCache& bases) {
  return Run(request, world, bases).complete();
}

}  // namespace finetune
