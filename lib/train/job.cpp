#include "train/job.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "config/names.h"
#include "hub/hub.h"
#include "objective/reinforcement.h"
#include "run/run_directory.h"
#include "train/sharing.h"

namespace finetune {
namespace {

// A run that changed its base keeps that beside the adapter.
PeftAdapter read_pretrained(const std::string& name, const fs::path& base, const Architecture& model,
                            ScalarUse scalar) {
  const fs::path folder = fetch_adapter(name).folder;
  const fs::path own_base = fs::weakly_canonical(folder / ".." / RunDirectory::kChangedBase);
  const bool in_a_run = fs::exists(own_base.parent_path() / RunDirectory::kHyperparameters);
  if (in_a_run && fs::exists(own_base) && !fs::equivalent(own_base, base)) {
    throw ConfigError(
        "adapter.pretrained_adapter_weights: {} fits only the base that its run made. Set base_model to {}.",
        folder.string(), own_base.string());
  }
  refuse_other_training(folder);
  return read_adapter(folder, model, scalar);
}

PeftAdapter adapter_for(const Config& config, const fs::path& base, const Architecture& model) {
  const auto& pretrained = config.adapter.pretrained_adapter_weights;
  const ScalarUse scalar = scalar_use(config.trainer);
  PeftAdapter adapter =
      pretrained ? read_pretrained(*pretrained, base, model, scalar) : new_adapter(config.adapter, model, scalar);
  if (!config.trainer.objective().supervised() && adapter.layout.style().dropout > 0) {
    log::note("the adapter's lora_dropout has no effect: `{}` trains without it, as in TRL.",
              name_of(config.trainer.type));
    adapter.layout.turn_off_dropout();
  }
  const HubName name =
      fs::is_directory(config.base_model) ? HubName{config.base_model} : split_hub_name(config.base_model);
  adapter.config["base_model_name_or_path"] = name.id;
  adapter.config.erase("revision");
  if (name.revision) adapter.config["revision"] = *name.revision;
  if (pretrained && has_own_scales(adapter)) {
    log::warning(
        "the adapter's rank_pattern or alpha_pattern gives modules scales of their own, which older vLLM does not "
        "read. To "
        "serve it there, export it with --format merged.");
  }
  return adapter;
}

void check_plateau_split(const SchedulerConfig& scheduler, const Splits& splits, bool evaluates) {
  const std::string& name = scheduler.reduce_eval_split;
  if (scheduler.reduce_on_plateau == 0 || name == "training") return;
  if (evaluates && (name == "test" ? splits.test : splits.validation).size() > 0) return;
  throw ConfigError(
      "trainer.learning_rate_scheduler.reduce_eval_split: no {} rows are evaluated. Add some, or use `training`.",
      name);
}

// KTO's authors advise that good answers weigh 1 to 4/3 times as much as bad ones, in total.
void warn_of_imbalance(const PreferenceConfig& settings, const Examples& rows) {
  double good = 0;
  for (int64_t index = 0; index < rows.size(); ++index) {
    const Role role = rows.tag(index).role;
    good += role == Role::Chosen || role == Role::Desirable ? 1 : 0;
  }
  const double bad = static_cast<double>(rows.size()) - good;
  if (good == 0 || bad == 0) {
    return log::warning(
        "all the training answers are {}, and KTO learns best from both kinds. Check trainer.label_column.",
        good == 0 ? "bad" : "good");
  }
  const double ratio = good * settings.desirable_weight / (bad * settings.undesirable_weight);
  if (good == bad || (ratio > 0.99 && ratio < 1.34)) return;
  const double even = bad * settings.undesirable_weight / good;
  log::warning(
      "there are {} good and {} bad training answers. To balance them, set trainer.desirable_weight between {:.3g} and "
      "{:.3g}.",
      good, bad, even, even * 4 / 3);
}

// The costliest that rows of this length can be: they share nothing, and all of them is learned.
Examples stand_in_rows(const Config& config, const ModelText& model, int64_t length) {
  if (length > config.stretched(model.context_length)) {
    throw ConfigError("--max_length: the model's context is {} tokens. Give at most that.",
                      config.stretched(model.context_length));
  }
  const TrainerConfig& trainer = config.trainer;
  const int64_t rows = std::max(trainer.effective_batch_size.value_or(0),
                                trainer.batch_size.value_or(1) * trainer.gradient_accumulation_steps.value_or(1) * 8);
  ExamplesBuilder examples;
  for (int64_t index = 0; index < 2 * std::clamp<int64_t>(rows, 32, 1024); ++index) {
    const std::vector<int32_t> ids(length, static_cast<int32_t>(index % model.vocabulary_size));
    const Role role = !trainer.compares_answers() ? Role::Answer : index % 2 == 0 ? Role::Chosen : Role::Rejected;
    examples.add({ids, ids}, {.role = role});
  }
  return std::move(examples).finish();
}

// The workload so far is that of the prompts alone. Any answer may be as long as it is allowed to be.
void add_sampling(Workload& workload, const Config& config, const Hardware& hardware) {
  const int64_t group = config.trainer.answers_per_prompt();
  workload.cache = cache_for_sampling(config, workload.rows, workload.longest_row);
  workload.other_models = Rewards::bytes(config, hardware, workload.longest_row);
  workload.rows *= group;
  workload.mean_row = (workload.mean_row / static_cast<double>(group)) +
                      static_cast<double>(std::min(config.generation.max_new_tokens.value(), workload.longest_row));
  workload.shared_prefix = 0;
  workload.longest_prefix = workload.longest_row;
  workload.repeated_tokens = {};
}

}  // namespace

Job::Job(const Config& config, const fs::path& folder, const Hardware& hardware, std::time_t date, TrainedRows earlier,
         std::optional<int64_t> row_length)
    : config(config),
      hardware(hardware),
      setup(setup_for(folder, config, hardware)),
      adapter(adapter_for(config, folder, setup.architecture)),
      trained(std::move(earlier)) {
  if (setup.fp8 && adapter.layout.style().dora) {
    throw ConfigError("trainer.precision: fp8 cannot train a DoRA adapter. Use bfloat16.");
  }
  if (const AdapterStyle& style = adapter.layout.style();
      drops_adapter_from_reference() && (style.dora || style.changes_embeddings())) {
    throw ConfigError(
        "trainer.reference: `base` needs a plain LoRA adapter, and this one has DoRA or trained embeddings. Use "
        "`start`.");
  }
  const Architecture& model = setup.architecture;
  text = {model.tokenizer.folder, model.vocabulary, model.context, date};
  splits = as_read = row_length ? Splits{stand_in_rows(config, text, *row_length)} : load_splits(config, text);
  trained.add(splits.training, rows_in_training(config, splits.training));
  for (Examples* rows : {&splits.validation, &splits.test}) *rows = trained.others_among(*rows);
  if (config.classifies() && !row_length) classes = find_classes(splits.training, config);
  for (Examples* rows : {&splits.training, &splits.validation, &splits.test}) *rows = respelled(*rows, classes, config);
  training = packer_for(splits.training, config, setup);
  validation = packer_for(splits.validation, config, setup);
  test = packer_for(splits.test, config, setup);
  epochs = {config, training.prefixes()};
  if (row_length) return;
  if (config.trainer.objective().verdicts()) warn_of_imbalance(config.trainer.preference, splits.training);
  warn_of_unknown_labels(splits.validation, "the validation rows", classes);
  warn_of_unknown_labels(splits.test, "the test rows", classes);
  for (const Examples* rows : {&splits.training, &splits.validation, &splits.test}) {
    if (config.trainer.samples_answers()) Rewards::check_rows(config, *rows);
  }
  check_plateau_split(config.trainer.learning_rate_scheduler, splits, !config.trainer.skip_all_evaluation);
}

OrderedJson Job::rows_left_out() const {
  return {{"validation", as_read.validation.count_rows() - splits.validation.count_rows()},
          {"test", as_read.test.count_rows() - splits.test.count_rows()}};
}

void Job::report_rows_left_out(bool begun) const {
  for (const auto& [name, set] : {std::pair{"validation", &Splits::validation}, {"test", &Splits::test}}) {
    const int64_t all = (as_read.*set).count_rows();
    const int64_t left = (splits.*set).count_rows();
    if (left == all) continue;
    if (left == 0 && !begun && !config.trainer.skip_all_evaluation) {
      throw InputError(
          "all {0} {1} rows are trained on, by this run or one that it continues, so none is left to score. Give "
          "other rows as {1}_set; or hold none out, with no such set and preprocessing.split.probabilities [1, 0, 0].",
          all, name);
    }
    log::warning(
        "{} of the {} {} rows are trained on, by this run or one that it continues, and are left out of its scores.",
        all - left, all, name);
  }
}

double Job::balance(const UpdateSize& size) const {
  Schedule schedule = this->schedule(size);
  double work = 0;
  double time = 0;
  for (int64_t update = 0; update < schedule.updates_per_epoch(); ++update) {
    double slowest = 0;
    for (const RowList& share : training.deal(schedule.rows(update), static_cast<int>(size.replicas))) {
      const double cost = training.cost(share);
      slowest = std::max(slowest, cost);
      work += cost;
    }
    time += slowest * static_cast<double>(size.replicas);
  }
  return work / time;
}

bool Job::changes_base() const {
  return setup.quantization && (adapter.removes() || (adapter.init == LoraInit::LoftQ && !config.quantization));
}

Plan Job::plan(const UpdateSize& size, const std::vector<int64_t>& limits, int64_t host_limit,
               std::optional<double> gather_rate, bool shares_gpu) const {
  const int replicas = count_replicas(config.backend, static_cast<int>(limits.size()));
  const UpdateSample sample(training, schedule(size), replicas);
  Workload workload = sample.workload();
  workload.removes = adapter.removes();
  workload.has_reference = config.trainer.has_reference();
  for (const Packer* split : {&training, &validation, &test}) {
    workload.longest_row =
        std::max(workload.longest_row, longest_example(config, setup.architecture, split->examples(), classes));
    workload.longest_prefix = std::max(workload.longest_prefix, split->prefixes().longest());
  }
  // These make examples of their own, which share their prompts.
  if (!classes.empty() || config.trainer.objective().verdicts()) workload.longest_prefix = workload.longest_row;
  if (config.trainer.samples_answers()) add_sampling(workload, config, hardware);
  if (config.trainer.pass_tokens.value_or(workload.longest_row) < workload.longest_row) {
    log::note("trainer.pass_tokens is raised to {}, which the longest row needs.", workload.longest_row);
  }
  return make_plan({config, setup, adapter.layout, workload, limits, host_limit,
                    gather_cost(hardware, setup, config.trainer.deterministic ? std::nullopt : gather_rate),
                    shares_gpu});
}

Config Job::settled_config() const {
  Config settled = config;
  if (splits.implied_chat) settled.prompt.chat = splits.implied_chat;
  return settled;
}

int count_replicas(const BackendConfig& backend, int ranks) {
  return backend.type == BackendType::Pipeline ? 1 : ranks;
}

}  // namespace finetune
