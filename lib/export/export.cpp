#include "export/export.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "adapter/model_writer.h"
#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "data/encode/prompts.h"
#include "engine/setup.h"
#include "export/gguf_file.h"
#include "export/gguf_model.h"
#include "export/llama_quantize.h"
#include "export/modelfile.h"
#include "run/run_directory.h"
#include "run/text_files.h"

namespace finetune {
namespace {

constexpr QuantizationConfig kNf4{4, QuantType::Nf4, /*double_quant=*/true, Precision::Auto};
constexpr double kLeastKept = 0.9;

bool is_gguf(ExportFormat format) { return format == ExportFormat::Gguf || format == ExportFormat::GgufAdapter; }

// Whether the adapter was initialised to fit the quantised base, and no other.
bool is_fitted(const TrainedRun& run) { return run.changed_base() || run.config().adapter.init == LoraInit::LoftQ; }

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
  if (is_gguf(request.format)) {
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
  if (is_gguf(request.format) && request.variant == Variant::Tuned &&
      run.config().trainer.type == TrainerType::Reward) {
    throw ConfigError("--format: llama.cpp has no place for a reward model's `score` head. Choose merged or nf4.");
  }
  if (request.format == ExportFormat::GgufAdapter && request.variant == Variant::Base) {
    throw ConfigError("--no_adapter leaves nothing for gguf-adapter. Pass --format gguf to write the base.");
  }
  if (request.into == MergeInto::Original && request.variant == Variant::Tuned && is_fitted(run)) {
    throw ConfigError(
        "--merge_into original: this adapter was initialised to fit only the quantised base. Leave the flag out.");
  }
}

at::ScalarType scalar_type(StoredType type) {
  if (type == StoredType::Float32) return at::kFloat;
  return type == StoredType::Float16 ? at::kHalf : at::kBFloat16;
}

FrozenMatrix in_nf4(const Tensor& weight) {
  FrozenMatrix matrix = FrozenMatrix::alone(at::kCPU, kNf4, at::kFloat, weight.size(0), weight.size(1));
  matrix.assign(weight);
  return matrix;
}

// A run's base and adapter, and one way to write them.
class Exporter {
 public:
  // The base for an adapter is the one that it was trained on, even if the run changed that.
  Exporter(const TrainedRun& run, const ExportRequest& request)
      : run_(run),
        request_(request),
        config_(run.config_for(Variant::Tuned)),
        files_(run.base(Variant::Tuned)),
        setup_(setup_in_float32(files_, config_)),
        adapter_(run.adapter(request.variant, setup_.architecture)),
        values_{&adapter_.layout,
                adapter_.weights ? adapter_.layout.read(SafetensorsFile(*adapter_.weights)) : Tensor()},
        reader_(files_, setup_, at::kCPU),
        text_(run.text()),
        prompter_(run.config(), text_, run.taught_tokens()) {
    untie_head(setup_, files_);
  }

  ExportResult write() {
    ExportResult result = choose();
    MergedWeights weights(reader_, values_, result.into);
    Staged output(request_.output);
    std::optional<PromptFormat> format;
    if (request_.format == ExportFormat::GgufAdapter) {
      write_gguf_adapter(output.path(), setup_.architecture, values_, result.type);
    } else if (request_.format == ExportFormat::Gguf) {
      // A GGUF base carries the run's format too, since it is there to take the run's gguf-adapter.
      format = prompt_format(prompter_, Runtime::LlamaCpp);
      write_gguf(output.path(), weights, *format, result);
    } else {
      if (request_.variant == Variant::Tuned) format = prompt_format(prompter_, Runtime::Transformers);
      write_folder(output.path(), weights, format, result.type);
    }
    output.commit();
    if (!format) return result;
    for (const std::string& task : format->left_to_user) log::note("{}", task);
    note_system_prompt(config_, request_.output);
    if (request_.format == ExportFormat::Gguf) write_modelfile(fs::absolute(request_.output), prompter_, *format);
    return result;
  }

 private:
  static ModelSetup setup_in_float32(const WeightFiles& files, Config config) {
    config.trainer.precision = Precision::Float32;
    return setup_for(files.folder(), config, {});
  }

  // Smallest first. A bfloat16 base is never given float16, which its activations may overflow.
  std::vector<StoredType> types() {
    if (request_.type) return {*request_.type};
    const at::ScalarType own = is_gguf(request_.format) ? at::kHalf : MergedWeights(reader_, {}, {}).stored_type();
    if (own == at::kFloat) return {StoredType::Float32};
    return {own == at::kHalf ? StoredType::Float16 : StoredType::BFloat16, StoredType::Float32};
  }

  // A quantised base's values lie on NF4's steps, to which a small change rounds back. The original ones lie between.
  std::vector<MergeInto> ways_to_merge() const {
    const bool may_choose =
        !request_.into && request_.format == ExportFormat::Nf4 && config_.quantization && !is_fitted(run_);
    if (may_choose) return {MergeInto::Trained, MergeInto::Original};
    return {request_.into.value_or(MergeInto::Trained)};
  }

  std::optional<double> measure(StoredType type, MergeInto into) {
    if (request_.format == ExportFormat::GgufAdapter)
      return measure_kept_in_factors(setup_.architecture, values_, type);
    return measure_kept(reader_, values_, into, [&](const ChangedRows& rows) {
      const bool quantised = request_.format == ExportFormat::Nf4 && rows.place;
      const auto stored = [&](const Tensor& weight) {
        return quantised ? in_nf4(weight).expanded() : as_stored(weight, type);
      };
      return stored(rows.merged) - stored(rows.base);
    });
  }

  ExportResult choose() {
    if (request_.llama_type) return {StoredType::Float16, request_.into.value_or(MergeInto::Trained)};
    const bool obeyed = request_.type && request_.format != ExportFormat::Nf4;  // whose layers the type does not reach
    std::optional<double> first;
    double most = 0;
    for (const StoredType type : types()) {
      for (const MergeInto into : ways_to_merge()) {
        const std::optional<double> kept = measure(type, into);
        if (obeyed || kept.value_or(1) >= kLeastKept) {
          if (first) {
            log::note("the usual export would keep {:.0f}% of the adapter's change, so this one is in {}{}.",
                      100 * *first, name_of(type),
                      into == MergeInto::Original ? ", and merged into the original weights" : "");
          }
          return {type, into, kept};
        }
        first = first ? first : kept;
        most = std::max(most, kept.value_or(0));
      }
    }
    throw ConfigError(
        "--format: rounding would keep only {:.0f}% of the adapter's change to the weights, so nothing is written. "
        "{}Choose --format merged, or load the adapter beside its base.",
        100 * most, request_.into == MergeInto::Trained ? "Leave out --merge_into, which may keep more. " : "");
  }

  void write_gguf(const fs::path& path, MergedWeights& weights, const PromptFormat& format, ExportResult& result) {
    if (!request_.llama_type) return write_gguf_model(path, weights, prompter_, format, result.type);
    const Staged wide(request_.output.string() + ".f16");
    write_gguf_model(wide.path(), weights, prompter_, format, result.type);
    log::info("quantising to {} with llama-quantize", *request_.llama_type);
    run_llama_quantize(wide.path(), path, *request_.llama_type);
    if (!values_.flat.defined()) return;
    // Only llama.cpp knows how it rounds, so what it stored is read back. The model is sound even if that fails.
    try {
      fs::remove(wide.path());
      dequantise_gguf(path, wide.path());
      const MappedFile stored(wide.path());
      result.kept = measure_kept(reader_, values_, result.into, [&](const ChangedRows& rows) {
        return read_gguf_rows(stored.bytes(), setup_.architecture, rows) - rows.base;
      });
    } catch (const MachineError& error) {
      log::warning("how much of the adapter's change is kept could not be measured: {}", error.what());
    }
  }

  void write_folder(const fs::path& path, MergedWeights& weights, const std::optional<PromptFormat>& format,
                    StoredType type) {
    FolderFormat folder{.dtype = scalar_type(type), .chat_template = format ? format->chat_template : std::nullopt};
    if (request_.format == ExportFormat::Nf4) {
      folder.quantization = kNf4;
      folder.quantise = [&](const ModulePlace& place) {
        return in_nf4(weights.read(setup_.architecture.weight_path(place) + ".weight"));
      };
    }
    write_model_folder(path, weights, folder, config_);
    if (format) fit_text_files(path, prompter_);
  }

  const TrainedRun& run_;
  const ExportRequest& request_;
  Config config_;
  WeightFiles files_;
  ModelSetup setup_;
  PeftAdapter adapter_;
  AdapterValues values_;
  WeightReader reader_;
  ModelText text_;
  Prompter prompter_;
};

ExportResult write_export(const TrainedRun& run, const ExportRequest& request) {
  const ExportResult result = Exporter(run, request).write();
  if (!result.kept) return result;
  const bool enough = *result.kept >= kLeastKept;
  log::write(enough ? log::Level::Info : log::Level::Warning,
             fmt::format("{} export keeps {:.0f}% of the adapter's change to the weights.{}", enough ? "The" : "the",
                         100 * *result.kept, enough ? "" : " Without --dtype it would keep at least 90%."));
  return result;
}

}  // namespace

const char* name_of(StoredType type) {
  return std::array{"float32", "float16", "bfloat16", "q8_0"}.at(static_cast<size_t>(type));
}

void check_request(const TrainedRun& run, const ExportRequest& request) {
  check_choices(run, request);
  if (request.llama_type) find_llama_quantize();
}

ExportResult export_run(const TrainedRun& run, const ExportRequest& request) {
  check_output(run, request);
  return write_export(run, request);
}

void merge_in_place(const TrainedRun& run) {
  const fs::path output = run.adapter_folder().parent_path() / RunDirectory::kWeights;
  ensure(output != run.adapter_folder(), "a run that merges keeps its adapter aside");
  write_export(run, {.output = output});
  log::info("The merged model is in {}", output.string());
}

}  // namespace finetune
