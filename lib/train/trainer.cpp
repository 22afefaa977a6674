#include "train/trainer.h"

#include <cmath>

#include "ops/streams.h"
#include "report/report.h"
#include "telemetry/nvml.h"

namespace finetune {
namespace {

constexpr double kSecondsBetweenCheckpoints = 540;  // with the step under way, a kill loses about ten minutes
constexpr double kSecondsRiskedOnEvaluating = 60;   // a checkpoint follows each evaluation, which may be long
constexpr double kSecondsBetweenGpuReports = 15;
constexpr int64_t kStepsBeforeRaisingScale = 1000;
constexpr double kMostLossScale = 1 << 24;

// The optimizer's buffers, with their prefixes in a checkpoint.
std::vector<std::pair<std::string, Tensor>> stored_buffers(const Optimizer& optimizer) {
  const ops::OptimizerBuffers& buffers = optimizer.buffers();
  return {{Checkpoint::kAdapter, buffers.parameters},
          {"first_moment/", buffers.first_moments},
          {"second_moment/", buffers.second_moments}};
}
constexpr const char* kBestPrefix = "best_adapter/";
constexpr const char* kReferencePrefix = "reference_adapter/";

// The reference model's adapter. With every B matrix at zero, the model equals its base.
Tensor reference_values(const Job& job, const Tensor& initial) {
  if (!initial.defined() || !job.drops_adapter_from_reference()) return initial;
  Tensor values = initial.clone();
  for (const AdapterTensor& tensor : job.adapter.layout.tensors())
    if (tensor.scale != 0) tensor.in(values).zero_();
  return values;
}

}  // namespace

Trainer::Trainer(const Job& job, const Plan& plan, Model& model, const Placement& place, TrainingState state,
                 std::function<bool()> interrupted)
    : job_(job),
      settings_(job.config.trainer),
      model_(model),
      place_(place),
      group_(*place.group),
      interrupted_(std::move(interrupted)),
      state_(std::move(state)),
      schedule_(job.schedule(state_.size)),
      runner_(model, place, plan, interrupted_),
      objective_(make_objective({job.config, runner_, job.training, job.classes, job.text, job.taught,
                                 BorrowedModel{model, plan, place_, settings_.deterministic}})),
      optimizer_(job.config, model.parameters(), model.gradients(), job.adapter.layout.first_trained(),
                 job.adapter.layout.first_boosted()),
      tokens_(identify(job.splits).tokens),
      scales_loss_(model.setup().dtype == at::kHalf) {
  if (job.evaluation_cache.sequences > 0)
    answerer_.emplace(job, runner_, BorrowedModel{model, plan, place_, settings_.deterministic});
  if (scales_loss_ && state_.loss_scale == 0) state_.loss_scale = settings_.initial_loss_scale;
  // After a resume on fewer ranks, the remaining ranks take over the row counts of the others.
  const std::vector<int64_t> earlier = std::exchange(state_.rows, std::vector<int64_t>(group_.size()));
  for (size_t rank = 0; rank < earlier.size(); ++rank) state_.rows[rank % state_.rows.size()] += earlier[rank];
  if (state_.is_new()) state_.scored_tokens = tokens_;
}

void Trainer::restore(const std::optional<Checkpoint>& resumed, const InitialAdapter& init) {
  const auto share = [&](const std::string& prefix, const Tensor& otherwise, const Tensor& buffer) {
    place_.broadcast(resumed ? job_.adapter.layout.read(resumed->file, prefix) : otherwise, buffer);
  };
  const auto share_on_host = [&](const std::string& prefix, const Tensor& otherwise) {
    share(prefix, otherwise, model_.parameters());
    return copy_adapter();
  };
  if (job_.adapter.removes()) removed_ = share_on_host(Checkpoint::kRemoved, init.removed);
  if (state_.best >= 0) best_ = share_on_host(kBestPrefix, {});
  for (const auto& [prefix, buffer] : stored_buffers(optimizer_))
    share(prefix, buffer.is_same(model_.parameters()) ? init.values : Tensor(), buffer);
  optimizer_.buffers().previous.copy_(model_.parameters());
  if (reference().defined()) share(kReferencePrefix, reference_values(job_, init.values), reference());
  objective_->restore(resumed && state_.scored_tokens == tokens_ ? &resumed->file : nullptr);
}

double Trainer::learning_rate() const {
  const SchedulerConfig& scheduler = settings_.learning_rate_scheduler;
  std::vector<double> losses;
  for (size_t i = 0; i < state_.evaluations.size() && scheduler.reduce_on_plateau > 0; ++i)
    losses.push_back(state_.evaluations[i].losses.at(scheduler.reduce_eval_split));
  return schedule_.learning_rate(state_.step) * plateau_factor(scheduler, losses);
}

Ending Trainer::run(RunWriter* writer, Reporter* reporter) try {
  writer_ = writer;
  reporter_ = reporter;
  since_step_.restart();
  const Ending ending = loop();
  if (ending == Ending::Interrupted) checkpoint();
  publish();
  return ending;
} catch (const ObjectiveError& error) {
  checkpoint();
  publish();
  const std::string directory = group_.broadcast(writer_ != nullptr ? writer_->directory().path().string() : "");
  throw Error(error.code(),
              fmt::format("{}\n  The run is saved after {} steps. To go on, add: --resume --run_directory {}",
                          error.what(), state_.step, directory));
}

Ending Trainer::loop() {
  if (state_.scored_tokens != tokens_ && !rescore_kept_adapter()) return Ending::Interrupted;
  while (true) {
    if (schedule_.evaluates_after(state_.step) && !state_.evaluated()) {
      if (!evaluate()) return Ending::Interrupted;
      checkpoint();
      publish();
      since_step_.restart();
    }
    if (state_.step >= schedule_.steps()) return Ending::Finished;
    if (stops_early()) {
      log::info("stopping early: the validation {} no longer improves", settings_.validation_metric);
      return Ending::StoppedEarly;
    }
    if (!step()) return Ending::Interrupted;
  }
}

// Returns false, having changed nothing, if any rank was interrupted. A step that overflows float16 runs again.
bool Trainer::step() {
  while (true) {
    const ops::Profile profile(ops::Profile::Of::Step, place_.device, group_.rank());
    const Tensor on_device = model_.tallies().zero_();
    const double loss_scale = scales_loss_ ? state_.loss_scale : 1;
    model_.balance().set_loss_scale(loss_scale);
    const std::optional<Effort> effort = objective_->accumulate(state_.step, schedule_.rows(state_.step), loss_scale,
                                                                on_device.slice(0, 0, Objective::kSums));
    if (!effort) return false;
    const Tensor tallies = finish_step(on_device, loss_scale).to(at::kDouble);
    const std::span tally(tallies.const_data_ptr<double>(), Model::kTallies);
    const double loss = tally[kLoss] / static_cast<double>(effort->terms);
    if (tally[kInterrupted] > 0) return false;
    // A step that ruins the adapter shows only in the next loss, so the last good adapter precedes that step.
    if (!std::isfinite(loss)) diverge(fmt::format("the loss is {}", loss), optimizer_.buffers().previous);
    if (!std::isfinite(tally[kNorm])) {
      lower_loss_scale();
      continue;
    }
    profile.write();
    record_step(*effort, tallies);
    if (tally[kGpuReportDue] > 0) report_gpus();
    if (tally[kCheckpointDue] > 0) checkpoint();
    return true;
  }
}

// Sums the gradient over the ranks, runs the optimizer, and returns the tallies on the host. Only that last copy waits
// for the device, so the host packs the next step's micro-batches meanwhile.
Tensor Trainer::finish_step(const Tensor& tallies, double loss_scale) {
  const Tensor& gradients = model_.gradients();
  if (interrupted_()) tallies[kInterrupted].fill_(1);
  const double unsaved =
      schedule_.evaluates_after(state_.step + 1) ? kSecondsRiskedOnEvaluating : kSecondsBetweenCheckpoints;
  if (since_checkpoint_.seconds() > unsaved) tallies[kCheckpointDue].fill_(1);
  const bool report_due = !since_gpu_report_ || since_gpu_report_->seconds() > kSecondsBetweenGpuReports;
  if (gradients.is_cuda() && report_due) tallies[kGpuReportDue].fill_(1);
  group_.all_reduce(gradients);
  optimizer_.step(state_.step, learning_rate(), loss_scale, tallies[kLoss], tallies[kInterrupted], tallies[kNorm]);

  if (const int64_t next = state_.step + 1; next < schedule_.steps())
    objective_->look_ahead(next, schedule_.rows(next));
  return tallies.cpu();
}

void Trainer::record_step(const Effort& effort, const Tensor& tallies) {
  const double seconds = since_step_.seconds();
  since_step_.restart();
  std::array<double, Objective::kSums> means{};
  const std::span tally(tallies.const_data_ptr<double>(), Model::kTallies);
  for (size_t i = 0; i < means.size(); ++i) means.at(i) = tally[i] / static_cast<double>(effort.terms);
  const Tensor of_experts = tallies.slice(0, Model::kTallies);
  means[kLoss] += model_.balance().loss(of_experts);
  if (reporter_ != nullptr) {
    Json metrics = objective_->metrics(means);
    metrics.update(model_.balance().metrics(of_experts));
    reporter_->step({state_.step + 1, (state_.step / schedule_.steps_per_epoch()) + 1, means[kLoss], tally[kNorm],
                     learning_rate(), effort.tokens, effort.computed_tokens, seconds,
                     ops::peak_memory(model_.parameters().device()), metrics});
  }
  ++state_.step;
  state_.loss_sum += means[kLoss] * static_cast<double>(effort.terms);
  state_.labels += effort.terms;
  state_.tokens += effort.tokens;
  state_.computed_tokens += effort.computed_tokens;
  state_.seconds += seconds;
  for (size_t rank = 0; rank < effort.rows.size(); ++rank) state_.rows[rank] += effort.rows[rank];
  if (scales_loss_ && ++state_.steps_at_scale == kStepsBeforeRaisingScale) {
    state_.loss_scale = std::min(2 * state_.loss_scale, kMostLossScale);
    state_.steps_at_scale = 0;
  }
}

void Trainer::lower_loss_scale() {
  if (!scales_loss_ || state_.loss_scale <= 1) diverge("the gradient is not finite", model_.parameters());
  state_.loss_scale /= 2;
  state_.steps_at_scale = 0;
  log::note("step {} overflowed float16, and runs again with a loss scale of {}.", state_.step + 1, state_.loss_scale);
}

void Trainer::diverge(const std::string& what, const Tensor& last_good) {
  std::string kept;
  if (writer_ != nullptr) {
    writer_->write_adapter(best_.defined() ? best_ : last_good.cpu());
    write_run_report(writer_->directory().path());
    kept = fmt::format(" The last good adapter is in {}.", writer_->directory().adapter().string());
  }
  kept = group_.broadcast(kept);  // also keeps the other ranks from ending the run before the adapter is saved
  throw DivergedError("training diverged after {} steps: {}. {}{}.{}", state_.step, what,
                      state_.step > 0 ? "Lower trainer.learning_rate" : "Check that the model's weights are finite",
                      scales_loss_ ? ", or use bfloat16 or float32, as this model may overflow float16" : "", kept);
}

// Adds the model's scores on each split that is evaluated. Returns false if interrupted.
bool Trainer::score(Evaluation& evaluation) {
  latest_answers_.clear();
  for (const auto& [name, split] : job_.named_splits()) {
    const bool wanted = split == &job_.training ? measures_training() : !settings_.skip_all_evaluation;
    if (!wanted || split->examples().size() == 0) continue;
    RowList rows = split->examples().rows();
    rows.resize(schedule_.evaluation_rows(std::ssize(rows)));
    std::optional<Json> scores = objective_->evaluate({name, *split, rows});
    if (!scores) return false;
    const double loss = evaluation.losses[name] = scores->at("loss");
    if (!std::isfinite(loss)) diverge(fmt::format("the {} loss is {}", name, loss), optimizer_.buffers().previous);
    scores->erase("loss");
    if (answerer_ && settings_.generates_on(name)) {
      std::optional<ScoredAnswers> answers = answerer_->evaluate(name, split->examples(), std::ssize(rows));
      if (!answers) return false;
      scores->update(Json(answers->summary()));
      latest_answers_.push_back(*std::move(answers));
    }
    if (!scores->empty()) evaluation.metrics[name] = *std::move(scores);
  }
  return true;
}

// A resumed run may tokenise its files differently, or leave out trained rows. The kept adapter's scores go into the
// summary and are compared with later scores, so they must be measured on the current rows.
bool Trainer::rescore_kept_adapter() {
  if (state_.best >= 0 || state_.evaluated()) {
    Evaluation& kept = state_.best >= 0 ? state_.evaluations[state_.best] : state_.evaluations.back();
    Evaluation anew = kept;
    for (const char* split : {"validation", "test"}) {
      anew.losses.erase(split);
      anew.metrics.erase(split);
    }
    const Tensor latest = copy_adapter();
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

// Returns false if interrupted, in which case a resumed run starts with this evaluation.
bool Trainer::evaluate() {
  Evaluation evaluation{state_.step};
  if (state_.labels > 0) evaluation.losses["training"] = state_.loss_sum / static_cast<double>(state_.labels);
  if (!score(evaluation)) return false;
  const bool best = is_best(evaluation);
  if (best) {
    state_.best = std::ssize(state_.evaluations);
    best_ = copy_adapter();
    best_answers_ = std::move(latest_answers_);
  }
  if (reporter_ != nullptr) reporter_->evaluation(evaluation, measures_training(), best);
  // A confusion matrix may be large, and reports show it only for the best and the last adapter.
  for (int64_t index = 0; index < std::ssize(state_.evaluations); ++index) {
    for (auto& [split, metrics] : state_.evaluations[index].metrics)
      if (index != state_.best) metrics.erase("confusion");
  }
  state_.evaluations.push_back(evaluation);
  state_.loss_sum = 0;
  state_.labels = 0;
  return true;
}

// A tie in validation_metric goes to the lower loss.
bool Trainer::is_best(const Evaluation& evaluation) const {
  const auto merit = [&](const Evaluation& one) {
    const std::string& metric = settings_.validation_metric;
    return std::pair{metric == "loss" ? 0 : find_score(one.metrics.at("validation"), metric).value_or(-INFINITY),
                     -one.losses.at("validation")};
  };
  return evaluation.losses.contains("validation") &&
         (state_.best < 0 || merit(evaluation) > merit(state_.evaluations[state_.best]));
}

bool Trainer::stops_early() const {
  if (settings_.early_stop <= 0 || state_.best < 0 || !state_.evaluated()) return false;
  return state_.step - state_.evaluations[state_.best].step >= settings_.early_stop * schedule_.interval();
}

std::string Trainer::agreed_hash(const Tensor& values) const {
  std::string hash = job_.adapter.file_sha256(values);
  require_agreement(group_, {{"the adapter", hash}}, ExitCode::MachineFailed,
                    "A GPU or a link may be faulty. Resume from the last checkpoint.");
  return hash;
}

void Trainer::checkpoint() {
  agreed_hash(model_.parameters().cpu());
  since_checkpoint_.restart();
  if (writer_ == nullptr) return;
  NamedTensors tensors = objective_->state();
  auto buffers = stored_buffers(optimizer_);
  buffers.insert(buffers.end(),
                 {{kBestPrefix, best_}, {Checkpoint::kRemoved, removed_}, {kReferencePrefix, reference()}});
  for (const auto& [prefix, buffer] : buffers)
    if (buffer.defined()) tensors.merge(job_.adapter.layout.named(buffer.cpu(), prefix));
  state_.metrics_bytes = reporter_->sync();
  save_checkpoint(writer_->directory().checkpoints(), state_, tensors);
}

void Trainer::publish() {
  if (writer_ == nullptr) return;
  writer_->write_adapter(kept_adapter());
  for (const ScoredAnswers& answers : std::exchange(best_answers_, {}))
    answers.save(writer_->directory().path() / kAnswerScores);
  writer_->write_statistics(state_);
}

void Trainer::report_gpus() {
  since_gpu_report_.emplace();
  const std::optional<GpuUsage> own = gpu_usage(gpu_uuid(place_.device.index()));
  const std::vector<GpuReading> by_rank =
      group_.gather(own ? GpuReading{own->utilization_percent.value_or(-1), own->memory_used} : GpuReading());
  if (reporter_ != nullptr) reporter_->gpus(state_.step, by_rank);
}

}  // namespace finetune
