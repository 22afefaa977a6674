#include "export/checks.h"

#include "adapter/model_writer.h"
#include "base/error.h"
#include "export/llama_quantize.h"

namespace finetune {
namespace {

bool lies_in(const fs::path& inner, const fs::path& outer) {
  const fs::path relative =
      fs::weakly_canonical(fs::absolute(inner)).lexically_relative(fs::weakly_canonical(fs::absolute(outer)));
  return !relative.empty() && *relative.begin() != "..";
}

}  // namespace

void check_request(const TrainedRun& run, const ExportRequest& request) {
  if ((request.type == StoredType::Q8 || request.llama_type) && request.format != ExportFormat::Gguf) {
    throw ConfigError("--dtype: {} is for --format gguf. Choose float32, float16 or bfloat16.",
                      request.llama_type.value_or("q8_0"));
  }
  if (request.format == ExportFormat::GgufAdapter && !run.has_adapter()) {
    throw ConfigError("--format: {} is a base model, with no adapter. Pass --format gguf.", run.name());
  }
  if (request.is_gguf() && request.variant == Variant::Tuned && run.config().trainer.objective().reward_model()) {
    throw ConfigError("--format: llama.cpp has no place for a reward model's `score` head. Choose merged or nf4.");
  }
  if (request.format == ExportFormat::GgufAdapter && request.variant == Variant::Base) {
    throw ConfigError("--no_adapter leaves nothing for gguf-adapter. Pass --format gguf to write the base.");
  }
  if (request.into == MergeInto::Original && request.variant == Variant::Tuned && run.fits_only_quantised_base()) {
    throw ConfigError(
        "--merge_into original: this adapter was initialised to fit only the quantised base. Leave the flag out.");
  }
  if (request.llama_type) find_llama_quantize();
}

void check_output(const TrainedRun& run, const ExportRequest& request) {
  const fs::path& output = request.output;
  for (const fs::path& needed : run.files()) {
    if (!lies_in(needed, output) && !(lies_in(output, needed) && fs::exists(output))) continue;
    throw ConfigError("--output: writing {} would destroy {}, which the run needs. Choose another path.",
                      output.string(), needed.string());
  }
  if (!fs::exists(fs::symlink_status(output)) || (fs::is_directory(output) && fs::is_empty(output))) return;
  if (!request.overwrite)
    throw ConfigError("--output: {} exists. Choose another path, or pass --overwrite.", output.string());
  if (!fs::is_directory(output)) return;
  if (request.is_gguf()) {
    throw ConfigError("--output: {} is a folder, which a GGUF file never replaces. Name the file.", output.string());
  }
  if (const std::optional<std::string> reason = why_not_a_written_model(output)) {
    throw ConfigError("--output: {} is not replaced, since {}. Choose another path.", output.string(), *reason);
  }
}

}  // namespace finetune
