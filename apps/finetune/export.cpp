#include "export/export.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "commands.h"
#include "dist/launch/rank.h"
#include "dist/launch/signals.h"
#include "ranks.h"

namespace finetune {

int run_export(const Options& options) {
  if (!options.format || !options.output) {
    throw ConfigError("export needs --format (merged, nf4, gguf or gguf-adapter) and --output PATH.");
  }
  const TrainedRun run = open_run(options);
  return run_rank(World{}, [&](const World& /*world*/) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    run.base(Variant::Tuned);
    arm_stop();  // so that what is half written is removed
    const std::string output = fs::absolute(
        export_run(run, {*options.format, *options.output, options.dtype, options.into_original,
                         options.no_adapter ? Variant::Base : Variant::Tuned, options.overwrite, options.llama_type}));
    log::info("The model is in {}", output);
    if (options.json) fmt::print("{}\n", dump_json({{"output", output}}));
    return 0;
  });
}

}  // namespace finetune
