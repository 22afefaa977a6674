#include "sweep/sweep.h"

#include <algorithm>
#include <set>

#include "base/strings.h"
#include "commands.h"
#include "config/kinds.h"
#include "config_source.h"
#include "data/read/sources.h"
#include "dist/launcher.h"
#include "dist/rank.h"
#include "ranks.h"
#include "run/run_directory.h"
#include "track/tracker.h"
#include "train.h"

namespace finetune {
namespace {

constexpr size_t kMostProblemsShown = 5;

int count_processes(const Options& options, const Machine& machine) {
  return options.launch.nproc.value_or(count_devices(machine));
}

bool takes_all_devices(const Config& config) { return config.backend.divides_model(); }

// A ConfigError names each invalid trial. The trials' warnings and notes are logged once each.
std::vector<Config> check_trials(const Options& options, const SearchSpace& space) {
  std::vector<Config> configs;
  std::vector<std::string> problems;
  std::set<std::string> said;
  for (size_t index = 0; index < space.trials.size(); ++index) {
    ConfigSource source = options.config;
    source.sweeps = true;
    for (const auto& [key, value] : space.trials[index].items())
      source.overrides.push_back({key, kinds::to_node(value), "the sweep"});
    try {
      ask_for_metric(space, source);
      const auto [config, warnings, notes, overridden] =
          check_config(completed(source, Network::Allowed, options.run_directory));
      require_data(config);
      const Machine machine = Machine::survey(choose_device(options, config), options.gpus);
      check_hardware(config, machine.hardware(takes_all_devices(config) ? count_processes(options, machine) : 1));
      configs.push_back(config);
      for (const auto& [level, messages] : {std::pair{log::Level::Warning, warnings}, {log::Level::Note, notes}}) {
        for (const std::string& message : messages) {
          if (said.insert(message).second) log::write(level, message);
        }
      }
    } catch (const ConfigError& error) {
      problems.push_back(fmt::format("trial {}, with {}: {}", index, dump_json(space.trials[index]), error.what()));
    }
  }
  if (problems.empty()) return configs;
  const size_t count = problems.size();
  problems.resize(std::min(count, kMostProblemsShown));
  throw ConfigError("{} of the {} trials cannot run, so none is started.\n{}", count, space.trials.size(),
                    join(problems, "\n"));
}

// Finished trials are ranked with the new trials, so the model and the data must be unchanged.
void require_unchanged_inputs(const SweepDirectory& directory, const std::optional<std::string>& encoding) {
  std::set<std::string> checked;
  for (const TrialFiles& trial : directory.trials()) {
    if (!trial.summary()) continue;
    const Json description = read_json(trial.run / "description.json");
    if (!checked.insert(description.value("model_hash", "") + description.value("data_hash", "")).second) continue;
    TrainedRun run(trial.run, {});
    run.use_encoding(encoding);
    if (const auto change = run.change_in(load_splits(run.config(), run.text())))
      throw InputError("cannot resume: {} since {} finished. Restore it, or start a new sweep.", *change, trial.name);
  }
}

// A trial whose model is divided gets ranks of its own.
std::optional<std::string> launch_trial(const Options& options, const TrialFiles& trial, int ranks) {
  std::vector<std::string> arguments = {options.arguments[0], "train",   "--config", trial.config,
                                        "--run_directory",    trial.run, "--resume"};
  if (options.device == DeviceChoice::Cpu) arguments.insert(arguments.end(), {"--device", "cpu"});
  if (options.mlflow) arguments.emplace_back("--mlflow");
  for (const int gpu : options.gpus) arguments.insert(arguments.end(), {"--gpus", std::to_string(gpu)});
  if (const auto& [command, timeout] = options.config.reward_command; command) {
    arguments.insert(arguments.end(), {"--reward_command", *command, "--reward_timeout", fmt::format("{}", timeout)});
  }
  const int code = launch(plan_layout(options.launch, ranks), arguments, {});
  return code == 0 ? std::nullopt
                   : std::optional(fmt::format("it ended with exit code {}. See {}", code, trial.log.string()));
}

Config config_of(const Options& options, const TrialFiles& trial) {
  const ConfigSource source{.file = trial.config, .reward_command = options.config.reward_command};
  return check_config(completed(source, Network::Allowed, trial.run)).config;
}

// A launcher must hold no GPU context, and a process cannot release its context.
bool can_run(const Options& options, const TrialFiles& trial) {
  return !ops::holds_gpu() || (ops::fatal_gpu_error().empty() && !takes_all_devices(config_of(options, trial)));
}

std::optional<std::string> run_trial(const Options& options, const TrialFiles& trial, const WorkerPlace& place,
                                     BaseCache& bases) {
  TrainRequest request{.config = config_of(options, trial),
                       .command = options.arguments,
                       .directory = trial.run,
                       .resume = fs::exists(trial.run)};
  request.machine = Machine::survey(choose_device(options, request.config), options.gpus);
  if (takes_all_devices(request.config)) {
    bases = {};
    return launch_trial(options, trial, count_processes(options, request.machine));
  }
  std::optional<std::string> failure;
  run_rank({.local_rank = place.slot, .local_size = place.slots}, [&](const World& world) {
    try {
      return with_device_errors([&] { return train_and_finish(request, options, world, bases).exit_code; });
    } catch (const std::exception& error) {
      failure = error.what();
      log::write(log::Level::Error, *failure);
      return 1;
    }
  });
  return failure;
}

void announce(const Options& options, const OrderedJson& line) {
  if (options.json) {
    fmt::print("{}\n", dump_json(line));
    std::fflush(stdout);
  }
  const std::string trial = fmt::format("trial {}, {}", line["trial"].dump(), dump_json(line["parameters"]));
  if (line.contains("error")) return log::warning("{}, failed: {}", trial, show(line["error"]));
  log::info("{}: training loss {}, validation loss {}", trial, show(line["train_loss"]), show(line["validation_loss"]));
}

int conclude(const Options& options, const SearchSpace& space, const SweepDirectory& directory) {
  const SweepResults results(space, directory);
  results.write();
  const std::string table = format_table(results.table());
  options.json ? log::info("{}", table) : fmt::print("{}", table);
  const bool ranked = results.has_best();
  log::info("The {} in {}", ranked ? "report and best_config.yaml are" : "report is", directory.path().string());
  const size_t unfinished = results.count("unfinished");
  if (unfinished > 0)
    log::info("{} trials are unfinished. To go on, add: --resume --run_directory {}", unfinished,
              directory.path().string());
  if (stop_signal() != 0) return exit_code_for_signal(stop_signal());
  if (results.count("failed") == space.trials.size())
    throw MachineError("every trial failed. Their logs are in {}.", (directory.path() / "trials").string());
  if (!results.comparable()) {
    log::warning(
        "the trials are not ranked, since their scores are over different rows or tokens, or by different objectives. "
        "To compare them, run `finetune evaluate --generate --dataset FILE` on each.");
  } else if (!ranked && unfinished == 0) {
    log::warning("no trial has a loss on hyperopt.split, so they are not ranked. Hold out rows for it.");
  }
  return 0;
}

// No worker opens a trial again once it has ended, so the sweep itself sends what MLflow missed of such trials.
void track_ended_trials(const SweepDirectory& directory) {
  for (const TrialFiles& trial : directory.trials()) {
    if (!trial.settled() || !fs::exists(trial.run / "description.json")) continue;
    const auto outcome = trial.summary() ? Tracker::Outcome::Finished : Tracker::Outcome::Failed;
    if (stop_signal() != 0 || !Tracker::finish_trial(trial.run, outcome)) return;
  }
}

}  // namespace

int run_sweep(const Options& options) {
  if (const auto place = given_worker_place()) {
    BaseCache bases;
    work_through_trials(
        *place, [&](const TrialFiles& trial) { return run_trial(options, trial, *place, bases); },
        [&](const TrialFiles& trial) { return can_run(options, trial); });
    return 0;
  }
  if (options.launch.nnodes.value_or(1) > 1 || options.metrics_port) {
    throw ConfigError("a sweep runs on one machine and serves no metrics. Remove --nnodes and --metrics_port.");
  }
  const SearchSpace space = read_space(options.config, options.grid);
  const std::vector<Config> configs = check_trials(options, space);
  const Machine machine = Machine::survey(choose_device(options, configs.front()), options.gpus);
  const int devices = count_processes(options, machine);
  const auto most = std::min<int64_t>({devices, std::ssize(configs), space.most_at_once.value_or(devices)});
  const bool divided = std::ranges::any_of(configs, takes_all_devices);
  const int slots = divided ? 1 : static_cast<int>(most);
  machine.require_room_for(divided ? devices : slots);
  spool_pipes(configs.front());
  const auto usual_directory = fs::path(options.output_directory) / options.experiment_name.value_or("hyperopt");
  const SweepDirectory directory(
      options.run_directory ? fs::path(*options.run_directory) : RunDirectory::make_new(usual_directory), configs,
      space.seed, options.resume);
  require_unchanged_inputs(directory, configs.front().preprocessing.encoding);

  log::info("{} trials, {} at a time. Their logs are in {}", configs.size(), slots,
            (directory.path() / "trials").string());
  std::optional<Tracker> tracker;
  if (options.mlflow) tracker.emplace(directory.path(), options.experiment_name);
  run_workers(directory, slots, options.arguments, options.max_time ? options.max_time : space.time_budget,
              options.launch.stall_timeout,
              [&](size_t trial) { announce(options, SweepResults::line_of(space, directory, trial)); });
  const int code = conclude(options, space, directory);
  if (!tracker) return code;
  tracker->outcome = code == 0 ? Tracker::Outcome::Finished : Tracker::Outcome::Interrupted;
  if (tracker->finish()) track_ended_trials(directory);
  return code;
}

}  // namespace finetune
