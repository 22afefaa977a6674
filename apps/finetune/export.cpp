#include "export/export.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "base/strings.h"
#include "commands.h"
#include "dist/rank.h"
#include "ranks.h"

namespace finetune {

int run_export(const Options& options) {
  if (!options.format || !options.output) {
    throw ConfigError(
        "export needs --format (merged, nf4, gguf, gguf-adapter, vllm-adapter or text-adapter) and --output PATH.");
  }
  const TrainedRun run = open_run(options);
  const std::optional<MergeInto> into =
      options.into_original ? std::optional(*options.into_original ? MergeInto::Original : MergeInto::Trained)
                            : std::nullopt;
  const ExportRequest request{
      *options.format,   *options.output,   options.dtype, into, options.no_adapter ? Variant::Base : Variant::Tuned,
      options.overwrite, options.llama_type};
  check_request(run, request);
  return run_rank(World{}, [&](const World& /*world*/) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    run.base(Variant::Tuned);
    arm_stop();  // so that a signal removes the half-written output
    const ExportResult result = export_run(run, request);
    const std::string output = fs::absolute(request.output);
    log::info("The model is in {}", output);
    OrderedJson line = {{"output", output},
                        {"dtype", ascii_lower(request.llama_type.value_or(name_of(result.type)))},
                        {"merge_into", result.into == MergeInto::Original ? "original" : "trained"},
                        {"change_kept", result.kept ? OrderedJson(*result.kept) : OrderedJson()}};
    if (result.projector) line["projector"] = result.projector->string();
    if (options.json) fmt::print("{}\n", dump_json(line));
    return 0;
  });
}

}  // namespace finetune
