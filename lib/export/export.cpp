#include "export/export.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "adapter/model_writer.h"
#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "data/encode/prompts.h"
#include "engine/setup.h"
#include "export/gguf_model.h"
#include "export/llama_quantize.h"
#include "export/modelfile.h"
#include "run/run_directory.h"
#include "text/tokenizer_files.h"

namespace finetune {
namespace {

constexpr QuantizationConfig kNf4{4, QuantType::Nf4, /*double_quant=*/true, Precision::Auto};

bool lies_in(const fs::path& inner, const fs::path& outer) {
  const fs::path relative =
      fs::weakly_canonical(fs::absolute(inner)).lexically_relative(fs::weakly_canonical(fs::absolute(outer)));
  return !relative.empty() && *relative.begin() != "..";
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
  if (request.format == ExportFormat::Gguf || request.format == ExportFormat::GgufAdapter) {
    throw ConfigError("--output: {} is a folder, which a GGUF file never replaces. Name the file.", output.string());
  }
  if (const std::optional<std::string> reason = why_not_a_written_model(output)) {
    throw ConfigError("--output: {} is not replaced, since {}. Choose another path.", output.string(), *reason);
  }
}

void check_choices(const TrainedRun& run, const ExportRequest& request) {
  if ((request.type == StoredType::Q8 || request.llama_type) && request.format != ExportFormat::Gguf) {
    throw ConfigError("--dtype: {} is for --format gguf. Choose float32, float16 or bfloat16.",
                      request.llama_type.value_or("q8_0"));
  }
  if (request.format == ExportFormat::GgufAdapter && !run.has_adapter()) {
    throw ConfigError("--format: {} is a base model, with no adapter. Pass --format gguf.", run.name());
  }
  const bool gguf = request.format == ExportFormat::Gguf || request.format == ExportFormat::GgufAdapter;
  if (gguf && request.variant == Variant::Tuned && run.config().trainer.type == TrainerType::Reward) {
    throw ConfigError("--format: llama.cpp has no place for a reward model's `score` head. Choose merged or nf4.");
  }
  if (request.format == ExportFormat::GgufAdapter && request.variant == Variant::Base) {
    throw ConfigError("--no_adapter leaves nothing for gguf-adapter. Pass --format gguf to write the base.");
  }
  const bool fitted = run.changed_base() || run.config().adapter.init == LoraInit::LoftQ;
  if (request.into_original && request.variant == Variant::Tuned && fitted) {
    throw ConfigError(
        "--merge_into original: this adapter was initialised to fit only the quantised base. Leave the flag out.");
  }
}

at::ScalarType scalar_type(StoredType type) {
  if (type == StoredType::Float32) return at::kFloat;
  return type == StoredType::Float16 ? at::kHalf : at::kBFloat16;
}

// Quantises merged weights again, and measures how much of the adapter's change that keeps.
class Requantiser {
 public:
  explicit Requantiser(MergedWeights& weights) : weights_(weights) {}

  FrozenMatrix operator()(const ModulePlace& place) {
    const Tensor base = weights_.base_of(place);
    const Tensor merged = base.clone();
    weights_.merge(place, merged);
    FrozenMatrix matrix = FrozenMatrix::alone(at::kCPU, kNf4, at::kFloat, place.out, place.in);
    matrix.assign(merged);
    const Tensor change = merged.sub_(base).flatten();
    kept_ += matrix.expanded().sub_(base).flatten().dot(change).item<double>();
    whole_ += change.dot(change).item<double>();
    return matrix;
  }

  void report(MergeInto into) const {
    if (whole_ == 0 || kept_ > 0.9 * whole_) return;
    log::warning(
        "rounding to 4 bits keeps {:.0f}% of the adapter's change to the weights. {}--format merged keeps it all.",
        100 * kept_ / whole_, into == MergeInto::Trained ? "--merge_into original keeps more, and " : "");
  }

 private:
  MergedWeights& weights_;
  double kept_ = 0;
  double whole_ = 0;
};

// A GGUF base carries the run's format too, since it is there to take the run's gguf-adapter.
void write_gguf(const ExportRequest& request, MergedWeights& weights, const Prompter& prompter,
                const fs::path& shipped) {
  const PromptFormat format = prompt_format(prompter, Runtime::LlamaCpp);
  Staged output(request.output);
  const Staged wide(request.output.string() + ".f16");
  write_gguf_model(request.llama_type ? wide.path() : output.path(), weights, prompter, format,
                   request.type.value_or(StoredType::Float16));
  if (request.llama_type) {
    log::info("quantising to {} with llama-quantize", *request.llama_type);
    run_llama_quantize(find_llama_quantize().value(), wide.path(), output.path(), *request.llama_type);
  }
  output.commit();
  write_modelfile(fs::absolute(shipped), prompter, format);
}

void write_folder(const ExportRequest& request, MergedWeights& weights, const Prompter& prompter,
                  const Config& config) {
  Staged output(request.output);
  Requantiser requantiser(weights);
  FolderFormat format{request.type ? scalar_type(*request.type) : weights.stored_type()};
  if (request.format == ExportFormat::Nf4) format = {format.dtype, kNf4, std::ref(requantiser)};
  if (request.variant == Variant::Tuned)
    format.chat_template = prompt_format(prompter, Runtime::Transformers).chat_template;
  write_model_folder(output.path(), weights, format, config);
  if (prompter.recipe().has_tokenizer()) write_stop_ids(output.path(), prompter.stop_ids());
  requantiser.report(request.into_original ? MergeInto::Original : MergeInto::Trained);
  output.commit();
}

// `shipped` is the file that a Modelfile is to name.
void write_export(const TrainedRun& run, const ExportRequest& request, const fs::path& shipped) {
  // The base for an adapter is the one that it was trained on, even if the run changed that.
  const fs::path base = run.base(Variant::Tuned);
  Config config = run.config_for(Variant::Tuned);
  config.trainer.precision = Precision::Float32;
  ModelSetup setup = setup_for(base, config, {});
  const WeightFiles files(base);
  const PeftAdapter adapter = run.adapter(request.variant, setup.architecture);
  untie_head(setup, files);
  const AdapterValues values{&adapter.layout,
                             adapter.weights ? adapter.layout.read(SafetensorsFile(*adapter.weights)) : Tensor()};
  WeightReader reader(files, setup, at::kCPU);
  MergedWeights weights(reader, values, request.into_original ? MergeInto::Original : MergeInto::Trained);
  const ModelText text = run.text();
  const Prompter prompter(run.config(), text);

  if (request.format == ExportFormat::Gguf) return write_gguf(request, weights, prompter, shipped);
  if (request.format != ExportFormat::GgufAdapter) return write_folder(request, weights, prompter, config);
  Staged output(request.output);
  write_gguf_adapter(output.path(), setup.architecture, values, request.type.value_or(StoredType::Float16));
  output.commit();
}

}  // namespace

fs::path export_run(const TrainedRun& run, const ExportRequest& request) {
  check_choices(run, request);
  ExportRequest possible = request;
  if (request.llama_type && !find_llama_quantize()) {
    possible.llama_type.reset();
    possible.output.replace_extension(".f16.gguf");
  }
  check_output(run, possible);
  write_export(run, possible, request.output);
  if (request.llama_type && !possible.llama_type) {
    log::warning("llama-quantize is not on PATH, so the model is in float16. Install llama.cpp, and finish with:\n  {}",
                 llama_quantize_command(possible.output, request.output, *request.llama_type));
  }
  return possible.output;
}

void merge_in_place(const TrainedRun& run) {
  const fs::path output = run.adapter_folder().parent_path() / RunDirectory::kWeights;
  ensure(output != run.adapter_folder(), "a run that merges keeps its adapter aside");
  write_export(run, {.output = output}, output);
  log::info("The merged model is in {}", output.string());
}

}  // namespace finetune
