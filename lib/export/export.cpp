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
  const fs::path base = run.base(Variant::Tuned);
  std::vector<fs::path> precious = run.directory() ? RunDirectory::parts_of(*run.directory()) : std::vector<fs::path>();
  precious.insert(precious.begin(),
                  {run.adapter_folder(), run.adapter_folder().parent_path() / RunDirectory::kHyperparameters, base});
  for (const fs::path& needed : precious) {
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
  if (request.type == StoredType::Q8 && request.format != ExportFormat::Gguf) {
    throw ConfigError("--dtype: q8_0 is for --format gguf. Choose float32, float16 or bfloat16.");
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

void write_export(const TrainedRun& run, const ExportRequest& request) {
  // The base for an adapter is the one that it was trained on, even if the run changed that.
  const fs::path base = run.base(Variant::Tuned);
  Config config = run.config_for(Variant::Tuned);
  config.trainer.precision = Precision::Float32;
  ModelSetup setup = setup_for(base, config, {});
  const WeightFiles files(base);
  untie_head(setup, files);
  const PeftAdapter adapter = run.adapter(request.variant, setup.architecture);
  const AdapterValues values{&adapter.layout,
                             adapter.weights ? adapter.layout.read(SafetensorsFile(*adapter.weights)) : Tensor()};
  WeightReader reader(files, setup, at::kCPU);
  const MergeInto into = request.into_original ? MergeInto::Original : MergeInto::Trained;
  MergedWeights weights(reader, values, into);

  Staged output(request.output);
  if (request.format == ExportFormat::Gguf) {
    write_gguf_model(output.path(), weights, run, request.type.value_or(StoredType::Float16));
  } else if (request.format == ExportFormat::GgufAdapter) {
    write_gguf_adapter(output.path(), setup.architecture, values, request.type.value_or(StoredType::Float16));
  } else {
    Requantiser requantiser(weights);
    FolderFormat format{request.type ? scalar_type(*request.type) : weights.stored_type()};
    if (request.format == ExportFormat::Nf4) format = {format.dtype, kNf4, std::ref(requantiser)};
    write_model_folder(output.path(), weights, format, config);
    const ModelText text = run.text();
    if (const Prompter prompter(run.config(), text); prompter.recipe().has_tokenizer())
      write_stop_ids(output.path(), prompter.stop_ids());
    requantiser.report(into);
  }
  output.commit();
}

}  // namespace

void export_run(const TrainedRun& run, const ExportRequest& request) {
  check_choices(run, request);
  check_output(run, request);
  write_export(run, request);
}

void merge_in_place(const TrainedRun& run) {
  const fs::path output = run.adapter_folder().parent_path() / RunDirectory::kWeights;
  ensure(output != run.adapter_folder(), "a run that merges keeps its adapter aside");
  write_export(run, {.output = output});
  log::info("The merged model is in {}", output.string());
}

}  // namespace finetune
