#include "ranks.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "data/read/sources.h"
#include "dist/launcher.h"
#include "dist/rank.h"
#include "grammar/answer_format.h"
#include "grammar/schema.h"

namespace finetune {

TrainedRun open_run(const Options& options) {
  TrainedRun run(options.model_paths.back(), options.config,
                 options.command == Command::Predict ? RowUse::Prompting : RowUse::Scoring);
  // A stored config has Ludwig's default, which samples, and would leave `evaluate`'s scores partly to chance.
  constexpr std::array kSampling = {"generation.do_sample", "generation.temperature", "generation.top_k",
                                    "generation.top_p"};
  const bool asked = std::ranges::any_of(kSampling, [&](const char* key) { return run.overrides(key); });
  if (options.command == Command::Evaluate && !asked) run.decode_greedily();
  return run;
}

Grammar schema_grammar(const Options& options, const Prompter& prompter) try {
  if (!options.schema) return nullptr;
  if (prompter.recipe().config().classifies())
    throw ConfigError("--schema: a classifier answers only with its labels. Leave the flag out.");
  return GrammarCompiler(prompter, prompter.stop_ids()).compile(AnswerFormat{options.schema}.describe(prompter));
} catch (const SchemaError& error) {
  throw ConfigError("{}: {}", options.schema_file.value(), error.what());
}

void warn_if_gpu_is_unused(const Machine& machine) {
  if (machine.why_cpu.empty()) return;
  log::warning("this machine has an NVIDIA GPU, but the CPU is used, because {}.", machine.why_cpu);
}

int run_on_model_ranks(const Options& options, const std::function<void(const TrainedRun&, const Placement&)>& body) {
  const std::optional<World> given = given_world(options.launch);
  if (given && given->rank > 0) log::set_level(log::Level::Error);
  const TrainedRun run = open_run(options);
  const Machine machine = Machine::survey(choose_device(options, run.config()), options.gpus);
  const auto rank = [&](const World& world) {
    return with_device_errors([&] {
      const at::AutoDispatchBelowADInplaceOrView no_autograd;
      const StallTimeoutPause pause(world);  // loading and typing may take any time
      warn_if_gpu_is_unused(machine);
      body(run, Placement(machine, world, run.config().trainer));
      return 0;
    });
  };
  if (given) return run_rank(*given, rank);

  const Layout layout = plan_layout(options.launch, run.config().backend.divides_model() ? count_devices(machine) : 1);
  machine.require_room_for(layout.nproc);
  if (options.names_dataset()) spool_pipes(run.config());
  return layout.needs_launcher() ? launch(layout, options.arguments, {}) : run_rank(World{}, rank);
}

}  // namespace finetune
