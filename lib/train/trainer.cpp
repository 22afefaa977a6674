#include "train/trainer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "base/log.h"
#include "base/strings.h"
#include "dist/collective/checks.h"
#include "ops/profile.h"
#include "report/run_report.h"

namespace finetune {
namespace {

constexpr double kSecondsBetweenCheckpoints = 540;  // and the update under way, within ten minutes
constexpr double kSecondsRiskedOnEvaluating = 60;   // an evaluation is followed by a checkpoint, but may be long
constexpr double kSecondsBetweenGpuReports = 15;
constexpr int64_t kUpdatesBeforeRaisingScale = 1000;
constexpr double kMostLossScale = 1 << 24;

// With their prefixes in a checkpoint.
std::vector<std::pair<std::string, Tensor>> stored_buffers(const Optimizer& optimizer) {
  const ops::OptimizerBuffers& buffers = optimizer.buffers();
  return {{Checkpoint::kAdapter, buffers.parameters},
          {"first_moment/", buffers.first_moments},
          {"second_moment/", buffers.second_moments}};
}
constexpr const char* kBestPrefix = "best_adapter/";
constexpr const char* kReferencePrefix = "reference_adapter/";

// With every B at zero, the model is its base.
Tensor reference_values(const Job& job, const Tensor& initial) {
  if (!initial.defined() || !job.drops_adapter_from_reference()) return initial;
  Tensor values = initial.clone();
  for (const AdapterTensor& tensor : job.adapter.layout.tensors()) {
    if (tensor.scale != 0) tensor.in(values).zero_();
  }
  return values;
}

}  // namespace

Trainer::Trainer(const Job& job, const Plan& plan, Model& model, TrainingState state,
                 const std::optional<Checkpoint>& resumed, const InitialAdapter& init, Environment environment)
    : job_(job),
      settings_(job.config.trainer),
      model_(model),
      env_(std::move(environment)),
      group_(*env_.place.group),
      state_(std::move(state)),
      schedule_(job.schedule(state_.size)),
      runner_(model, group_, plan, env_.interrupted),
      objective_(make_objective({job.config,
                                 runner_,
                                 job.training,
                                 job.classes,
                                 job.text,
                                 job.taught,
                                 {model, plan, env_.place, settings_.deterministic}})),
      optimizer_(job.config, model.parameters(), model.gradients(), job.adapter.layout.first_trained(),
                 job.adapter.layout.first_boosted()),
      tokens_(identify(job.splits).tokens),
      scales_loss_(model.setup().dtype == at::kHalf) {
  if (scales_loss_ && state_.loss_scale == 0) state_.loss_scale = settings_.initial_loss_scale;
  // Rows counted on ranks that are gone go to those that remain.
  const std::vector<int64_t> earlier = std::exchange(state_.rows, std::vector<int64_t>(group_.size()));
  for (size_t rank = 0; rank < earlier.size(); ++rank) state_.rows[rank % state_.rows.size()] += earlier[rank];
  if (state_.is_new()) state_.scored_tokens = tokens_;
  restore(resumed, init);
}

void Trainer::restore(const std::optional<Checkpoint>& resumed, const InitialAdapter& init) {
  const auto share = [&](const std::string& prefix, const Tensor& otherwise, const Tensor& buffer) {
    env_.place.broadcast(resumed ? job_.adapter.layout.read(resumed->file, prefix) : otherwise, buffer);
  };
  const auto share_on_host = [&](const std::string& prefix, const Tensor& otherwise) {
    share(prefix, otherwise, model_.parameters());
    return model_.parameters().to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  };
  if (job_.adapter.removes()) removed_ = share_on_host(Checkpoint::kRemoved, init.removed);
  if (state_.best >= 0) best_ = share_on_host(kBestPrefix, {});
  for (const auto& [prefix, buffer] : stored_buffers(optimizer_)) {
    share(prefix, buffer.is_same(model_.parameters()) ? init.values : Tensor(), buffer);
  }
  optimizer_.buffers().previous.copy_(model_.parameters());
  if (reference().defined()) share(kReferencePrefix, reference_values(job_, init.values), reference());
  objective_->restore(resumed && state_.scored_tokens == tokens_ ? &resumed->file : nullptr);
}

double Trainer::learning_rate() const {
  const SchedulerConfig& scheduler = settings_.learning_rate_scheduler;
  std::vector<double> losses;
  for (size_t i = 0; i < state_.evaluations.size() && scheduler.reduce_on_plateau > 0; ++i) {
    losses.push_back(state_.evaluations[i].losses.at(scheduler.reduce_eval_split));
  }
  return schedule_.learning_rate(state_.update) * plateau_factor(scheduler, losses);
}

Ending Trainer::run() {
  if (env_.directory != nullptr) {
    reporter_.emplace(env_.directory->path(), state_, schedule_.updates(), env_.metrics);
    if (env_.started) env_.started(env_.directory->path());
  }
  since_update_.restart();
  std::optional<Ending> ending;
  try {
    while (!ending) ending = step();
  } catch (const ObjectiveError& error) {
    checkpoint();
    publish();
    const std::string directory =
        group_.broadcast_text(env_.directory != nullptr ? env_.directory->path().string() : "");
    throw Error(error.code(),
                fmt::format("{}\n  The run is saved after {} updates. To go on, add: --resume --run_directory {}",
                            error.what(), state_.update, directory));
  }
  if (ending == Ending::Interrupted) checkpoint();
  publish();
  reporter_.reset();
  return *ending;
}

std::optional<Ending> Trainer::step() {
  if (state_.scored_tokens != tokens_ && !rescore_kept_adapter()) return Ending::Interrupted;
  if (schedule_.evaluates_after(state_.update) && !state_.evaluated()) {
    if (!evaluate()) return Ending::Interrupted;
    checkpoint();
    publish();
    since_update_.restart();
  }
  if (state_.update >= schedule_.updates()) return Ending::Finished;
  if (stops_early()) return Ending::StoppedEarly;
  if (!update()) return Ending::Interrupted;
  return std::nullopt;
}

// False if any rank was interrupted, and then nothing has changed. An update that overflows float16 runs again.
bool Trainer::update() {
  while (true) {
    const ops::Profile profile(ops::Profile::Of::Update, env_.place.device, group_.rank());
    const Tensor on_device = model_.gradients().slice(0, -Model::kTallies).zero_();
    const double loss_scale = scales_loss_ ? state_.loss_scale : 1;
    const std::optional<Effort> effort = objective_->accumulate(state_.update, schedule_.rows(state_.update),
                                                                loss_scale, on_device.slice(0, 0, Objective::kSums));
    if (!effort) return false;
    const Tensor tallies = finish_update(on_device, loss_scale).to(at::kDouble);
    const std::span tally(tallies.const_data_ptr<double>(), Model::kTallies);
    const double loss = tally[kLoss] / static_cast<double>(effort->terms);
    if (tally[kInterrupted] > 0) return false;
    // A step that ruins the adapter shows only in the next loss, so the last good adapter is the one before it.
    if (!std::isfinite(loss)) diverge(fmt::format("the loss is {}", loss), optimizer_.buffers().previous);
    if (!std::isfinite(tally[kNorm])) {
      lower_loss_scale();
      continue;
    }
    profile.write();
    record_update(*effort, tally);
    if (tally[kGpuReportDue] > 0) report_gpus();
    if (tally[kCheckpointDue] > 0) checkpoint();
    return true;
  }
}

// Sums the gradient over the ranks, steps, and gives the tallies on the host. Until then nothing here waits for the
// device, so the next update is prepared meanwhile.
Tensor Trainer::finish_update(const Tensor& tallies, double loss_scale) {
  const Tensor& gradients = model_.gradients();
  if (env_.interrupted()) tallies[kInterrupted].fill_(1);
  const double unsaved =
      schedule_.evaluates_after(state_.update + 1) ? kSecondsRiskedOnEvaluating : kSecondsBetweenCheckpoints;
  if (since_checkpoint_.seconds() > unsaved) tallies[kCheckpointDue].fill_(1);
  const bool report_due = !since_gpu_report_ || since_gpu_report_->seconds() > kSecondsBetweenGpuReports;
  if (gradients.is_cuda() && report_due) tallies[kGpuReportDue].fill_(1);
  group_.all_reduce(gradients);
  optimizer_.cancel_step_unless_finite(tallies[kLoss]);
  optimizer_.cancel_step_if(tallies[kInterrupted] > 0);
  optimizer_.step(state_.update, learning_rate(), loss_scale, tallies[kNorm]);

  if (const int64_t next = state_.update + 1; next < schedule_.updates())
    objective_->look_ahead(next, schedule_.rows(next));
  return tallies.cpu();
}

void Trainer::record_update(const Effort& effort, std::span<const double> tallies) {
  const double seconds = since_update_.seconds();
  since_update_.restart();
  std::array<double, Objective::kSums> means{};
  for (size_t i = 0; i < means.size(); ++i) means.at(i) = tallies[i] / static_cast<double>(effort.terms);
  if (reporter_) {
    reporter_->update({state_.update + 1, (state_.update / schedule_.updates_per_epoch()) + 1, means[kLoss],
                       tallies[kNorm], learning_rate(), effort.tokens, effort.computed_tokens, seconds,
                       ops::peak_memory(model_.parameters().device()), objective_->metrics(means)});
  }
  ++state_.update;
  state_.loss_sum += means[kLoss] * static_cast<double>(effort.terms);
  state_.labels += effort.terms;
  state_.tokens += effort.tokens;
  state_.computed_tokens += effort.computed_tokens;
  state_.seconds += seconds;
  for (size_t rank = 0; rank < effort.rows.size(); ++rank) state_.rows[rank] += effort.rows[rank];
  if (scales_loss_ && ++state_.updates_at_scale == kUpdatesBeforeRaisingScale) {
    state_.loss_scale = std::min(2 * state_.loss_scale, kMostLossScale);
    state_.updates_at_scale = 0;
  }
}

void Trainer::lower_loss_scale() {
  if (!scales_loss_ || state_.loss_scale <= 1) diverge("the gradient is not finite", model_.parameters());
  state_.loss_scale /= 2;
  state_.updates_at_scale = 0;
  log::note("update {} overflowed float16, and runs again with a loss scale of {}.", state_.update + 1,
            state_.loss_scale);
}

void Trainer::diverge(const std::string& what, const Tensor& last_good) {
  std::string kept;
  if (env_.directory != nullptr) {
    save_adapter(best_.defined() ? best_ : last_good.cpu());
    write_run_report(env_.directory->path());
    kept = fmt::format(" The last good adapter is in {}.", env_.directory->adapter().string());
  }
  kept = group_.broadcast_text(kept);  // no rank may end the run before it is saved
  throw DivergedError("training diverged after {} updates: {}. {}{}.{}", state_.update, what,
                      state_.update > 0 ? "Lower trainer.learning_rate" : "Check that the model's weights are finite",
                      scales_loss_ ? ", or use bfloat16 or float32, as this model may overflow float16" : "", kept);
}

// Adds the model's scores on each split that is evaluated. False if it was interrupted.
bool Trainer::score(Evaluation& evaluation) {
  for (const auto& [name, split] : {std::pair{"training", &job_.training}, std::pair{"validation", &job_.validation},
                                    std::pair{"test", &job_.test}}) {
    const bool wanted = split == &job_.training ? measures_training() : !settings_.skip_all_evaluation;
    if (!wanted || split->examples().size() == 0) continue;
    RowList rows = split->examples().rows();
    rows.resize(schedule_.evaluation_rows(std::ssize(rows)));
    std::optional<Json> scores = objective_->evaluate({name, *split, rows});
    if (!scores) return false;
    const double loss = evaluation.losses[name] = scores->at("loss");
    if (!std::isfinite(loss)) diverge(fmt::format("the {} loss is {}", name, loss), optimizer_.buffers().previous);
    scores->erase("loss");
    if (!scores->empty()) evaluation.metrics[name] = *std::move(scores);
  }
  return true;
}

// A resumed run may now read its files otherwise, or leave out trained rows. Later adapters are compared with the kept
// one, and the summary gives its scores, so those must be of today's rows.
bool Trainer::rescore_kept_adapter() {
  if (state_.best >= 0 || state_.evaluated()) {
    Evaluation& kept = state_.best >= 0 ? state_.evaluations[state_.best] : state_.evaluations.back();
    Evaluation anew = kept;
    for (const char* split : {"validation", "test"}) {
      anew.losses.erase(split);
      anew.metrics.erase(split);
    }
    const Tensor latest = model_.parameters().to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    model_.parameters().copy_(kept_adapter());
    const bool whole = score(anew);
    model_.parameters().copy_(latest);
    if (!whole) return false;
    kept = anew;
    if (!kept.losses.contains("validation")) std::tie(state_.best, best_) = std::pair(-1, Tensor());
  }
  state_.scored_tokens = tokens_;
  return true;
}

// False if it was interrupted, and then a resumed run starts with it.
bool Trainer::evaluate() {
  Evaluation evaluation{state_.update};
  if (state_.labels > 0) evaluation.losses["training"] = state_.loss_sum / static_cast<double>(state_.labels);
  if (!score(evaluation)) return false;
  const bool best = is_best(evaluation);
  if (best) {
    state_.best = std::ssize(state_.evaluations);
    if (!best_.defined()) best_ = at::zeros(model_.parameters().sizes());
    best_.copy_(model_.parameters());
  }
  if (reporter_) reporter_->evaluation(evaluation, measures_training(), best);
  // A confusion matrix may be large, and only those of the best and the last adapter are shown.
  for (int64_t index = 0; index < std::ssize(state_.evaluations); ++index) {
    for (auto& [split, metrics] : state_.evaluations[index].metrics) {
      if (index != state_.best) metrics.erase("confusion");
    }
  }
  state_.evaluations.push_back(evaluation);
  state_.loss_sum = 0;
  state_.labels = 0;
  return true;
}

// Of two with the same accuracy, the one with the lower loss.
bool Trainer::is_best(const Evaluation& evaluation) const {
  const auto merit = [&](const Evaluation& one) {
    const std::string& metric = settings_.validation_metric;
    return std::pair{metric == "loss" ? 0 : one.metrics.at("validation").at(metric).get<double>(),
                     -one.losses.at("validation")};
  };
  return evaluation.losses.contains("validation") &&
         (state_.best < 0 || merit(evaluation) > merit(state_.evaluations[state_.best]));
}

bool Trainer::stops_early() const {
  if (settings_.early_stop <= 0 || state_.best < 0 || !state_.evaluated()) return false;
  return state_.update - state_.evaluations[state_.best].update >= settings_.early_stop * schedule_.interval();
}

void Trainer::checkpoint() {
  const AdapterLayout& layout = job_.adapter.layout;
  require_agreement(group_, {{"the adapter", job_.adapter.file_sha256(model_.parameters().cpu())}},
                    ExitCode::MachineFailed, "A GPU or a link may be faulty. Resume from the last checkpoint.");
  since_checkpoint_.restart();
  if (!reporter_) return;
  NamedTensors tensors = best_.defined() ? layout.named(best_, kBestPrefix) : NamedTensors();
  if (removed_.defined()) tensors.merge(layout.named(removed_, Checkpoint::kRemoved));
  for (const auto& [prefix, buffer] : stored_buffers(optimizer_)) tensors.merge(layout.named(buffer.cpu(), prefix));
  if (reference().defined()) tensors.merge(layout.named(reference().cpu(), kReferencePrefix));
  tensors.merge(objective_->state());
  state_.metrics_bytes = reporter_->sync();
  Checkpoints(env_.directory->checkpoints()).save(state_, tensors);
}

void Trainer::save_adapter(const Tensor& values) {
  env_.directory->forget_results_unless([&] { return job_.adapter.file_sha256(values); });
  job_.adapter.save(env_.directory->adapter(), values);
  if (env_.add_tokenizer) std::exchange(env_.add_tokenizer, {})();
}

void Trainer::publish() {
  if (env_.directory == nullptr) return;
  const auto& output = job_.config.output_feature;
  save_adapter(kept_adapter());
  write_json(env_.directory->path() / "training_statistics.json",
             training_statistics(state_, output ? output->name : "output"));
}

void Trainer::report_gpus() {
  since_gpu_report_.emplace();
  const std::optional<GpuUsage> own = gpu_usage(gpu_uuid(model_.parameters().device().index()));
  const std::string message =
      own ? fmt::format("{} {} {}", own->utilization_percent.value_or(-1), own->memory_used, own->memory_total) : "";
  std::vector<std::optional<GpuUsage>> by_rank;
  for (const std::string& text : group_.all_gather_text(message)) {
    std::optional<GpuUsage>& usage = by_rank.emplace_back();
    if (text.empty()) continue;
    const std::vector<std::string> fields = split(text, ' ');
    usage = {std::stoi(fields[0]), std::stoll(fields[1]), std::stoll(fields[2])};
    if (usage->utilization_percent < 0) usage->utilization_percent.reset();
  }
  if (reporter_) reporter_->gpus(state_.update, by_rank);
}

}  // namespace finetune
