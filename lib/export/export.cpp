#include "export/export.h"

#include <ATen/TensorOperators.h>

#include "base/log.h"
#include "base/strings.h"
#include "dist/rank.h"
#include "engine/setup.h"
#include "export/adapter_folders.h"
#include "export/gguf_file.h"
#include "export/gguf_model.h"
#include "export/gguf_projector.h"
#include "gguf/base.h"
#include "run/run_directory.h"
#include "text/chat_sources.h"

namespace finetune {
namespace {

constexpr QuantizationConfig kNf4{4, QuantType::Nf4, /*double_quant=*/true, Precision::Auto};
constexpr double kLeastKept = 0.9;  // the share of the adapter's change that an export should keep

bool lies_in(const fs::path& inner, const fs::path& outer) {
  const fs::path relative =
      fs::weakly_canonical(fs::absolute(inner)).lexically_relative(fs::weakly_canonical(fs::absolute(outer)));
  return !relative.empty() && *relative.begin() != "..";
}

// Writing the output must destroy nothing, except an earlier export under --overwrite.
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
  if (is_exported_adapter(output)) return;
  if (const std::optional<std::string> reason = why_not_a_written_model(output)) {
    throw ConfigError("--output: {} is not replaced, since {}. Choose another path.", output.string(), *reason);
  }
}

// A projector replaces only a file, and only under --overwrite.
void check_projector_output(const TrainedRun& run, const fs::path& path, bool overwrite) {
  if (fs::is_directory(path))
    throw ConfigError("--output: the projector's path, {}, is a folder. Choose another name.", path.string());
  check_output(run, {.format = ExportFormat::Gguf, .output = path, .overwrite = overwrite});
  if (fs::exists(path)) log::note("the projector replaces {}.", path.string());
}

std::unique_ptr<FrozenMatrix> in_nf4(const Tensor& weight) {
  std::unique_ptr<FrozenMatrix> matrix = new_matrix(at::kCPU, {kNf4, at::kFloat, weight.size(0), weight.size(1)});
  matrix->quantise(weight);
  return matrix;
}

// Chooses a type and a base to merge into, and writes one export.
class Exporter {
 public:
  // The base is the one that the adapter was trained on, even if the run changed the base's weights.
  Exporter(const TrainedRun& run, const ExportRequest& request)
      : run_(run),
        request_(request),
        config_(run.config_for(Variant::Tuned)),
        files_(run.base(Variant::Tuned)),
        setup_(setup_in_float32(files_, config_)),
        adapter_(run.adapter(request.variant, setup_.architecture)),
        values_{&adapter_.layout,
                adapter_.weights ? adapter_.layout.read_peft(SafetensorsFile(*adapter_.weights)) : Tensor()},
        reader_(files_, setup_, at::kCPU),
        text_(run.text()),
        prompter_(run.config(), text_, run.taught_tokens()) {
    follow_files(setup_, files_);
  }

  ExportResult write() {
    ExportResult result = choose();
    Staged output(request_.output);
    std::optional<PromptFormat> format;
    std::optional<Staged> projector;
    if (request_.format == ExportFormat::GgufAdapter) {
      const GgufWeights* base = files_.gguf();
      write_gguf_adapter(output.path(), setup_.architecture, values_, result.type, base);
      if (base != nullptr) format = prompt_format(prompter_, Runtime::LlamaCpp);
    } else if (request_.format == ExportFormat::VllmAdapter) {
      write_vllm_adapter(output.path(), setup_.architecture, adapter_, values_.flat, traits_of(result.type).dtype);
    } else if (request_.format == ExportFormat::TextAdapter) {
      write_text_adapter(output.path(), adapter_, traits_of(result.type).dtype);
    } else if (request_.format == ExportFormat::Gguf) {
      // A GGUF base has the run's prompt format too, since its purpose is to take the run's gguf-adapter.
      format = prompt_format(prompter_, Runtime::LlamaCpp);
      if (setup_.architecture.vision) write_projector(projector, result);
      write_gguf(output.path(), *format, result);
    } else {
      if (request_.variant == Variant::Tuned) format = prompt_format(prompter_, Runtime::Transformers);
      write_folder(output.path(), format, result);
    }
    output.commit();
    if (result.projector) projector->commit();
    if (format) {
      for (const std::string& task : format->left_to_user) log::note("{}", task);
      note_system_prompt(config_, request_.output);
      if (request_.format == ExportFormat::Gguf) accompany_model(*format, result.projector);
      if (request_.format == ExportFormat::GgufAdapter) accompany_adapter(*format);
    }
    if (!keeps_enough(result)) {
      log::warning(
          "the export keeps {:.0f}% of the adapter's change to the weights. Without --dtype it would keep at "
          "least 90%.",
          100 * *result.kept);
    } else if (result.kept) {
      log::info("The export keeps {:.0f}% of the adapter's change to the weights.", 100 * *result.kept);
    }
    return result;
  }

 private:
  static ModelSetup setup_in_float32(const WeightFiles& files, Config config) {
    config.trainer.precision = Precision::Float32;
    return setup_for(files.folder(), config, {});
  }

  // The types to try, smallest first. A bfloat16 base is never given float16, which its activations may overflow.
  std::vector<StoredType> types() {
    if (request_.type) return {*request_.type};
    const at::ScalarType own = request_.is_gguf() ? at::kHalf : MergedWeights(reader_, {}, {}).stored_type();
    if (own == at::kFloat) return {StoredType::Float32};
    return {own == at::kHalf ? StoredType::Float16 : StoredType::BFloat16, StoredType::Float32};
  }

  // Quantising again may round a small change back to the quantised base's own values. The original weights lie
  // between those values, so merging into the original weights is the second choice.
  std::vector<MergeInto> ways_to_merge() const {
    const bool quantises =
        request_.format == ExportFormat::Nf4 || request_.type == StoredType::Q8 || request_.llama_type;
    if (quantises && !request_.into && config_.quantization && !run_.fits_only_quantised_base())
      return {MergeInto::Trained, MergeInto::Original};
    return {request_.into.value_or(MergeInto::Trained)};
  }

  std::optional<double> measure(StoredType type, MergeInto into) {
    if (request_.is_adapter()) return measure_kept_in_factors(setup_.architecture, values_, type);
    return measure_kept(reader_, values_, into, [&](const ChangedRows& rows) {
      const bool quantised =
          request_.format == ExportFormat::Nf4 && rows.place && rows.place->role == ModuleRole::Linear;
      const auto stored = [&](const Tensor& weight) {
        return quantised ? in_nf4(weight)->dequantised() : as_stored(weight, type);
      };
      return stored(rows.merged) - stored(rows.base);
    });
  }

  static bool keeps_enough(const ExportResult& choice) { return choice.kept.value_or(1) >= kLeastKept; }

  static void note_choice(const ExportResult& usual, const ExportResult& taken) {
    if (taken.type == usual.type && taken.into == usual.into) return;
    log::note("the usual export would keep {:.0f}% of the adapter's change, so this one is {}.",
              100 * usual.kept.value_or(1),
              taken.into != usual.into ? "merged into the original weights" : "in float32");
  }

  ExportResult choose() {
    if (request_.llama_type) return {StoredType::Float16, ways_to_merge().front()};  // measured once written
    std::vector<ExportResult> tried;
    for (const StoredType type : types()) {
      for (const MergeInto into : ways_to_merge()) {
        tried.push_back({type, into, measure(type, into)});
        if (!keeps_enough(tried.back())) continue;
        note_choice(tried.front(), tried.back());
        return tried.back();
      }
    }
    if (request_.type && request_.format != ExportFormat::Nf4) return tried.front();  // nf4's layers ignore --dtype
    const double most = std::ranges::max(tried, {}, &ExportResult::kept).kept.value_or(0);
    throw ConfigError(
        "--format: rounding would keep only {:.0f}% of the adapter's change to the weights, so nothing is written. "
        "{}Choose --format merged, or load the adapter beside its base.",
        100 * most, request_.into == MergeInto::Trained ? "Leave out --merge_into, which may keep more. " : "");
  }

  bool learned_from_pictures() const {
    const std::optional<fs::path> directory = run_.directory();
    return directory ? read_json(*directory / "description.json").value("pictures", 0) > 0
                     : config_.prompt.names_images();
  }

  // A run on text alone is exported even without its tower.
  void write_projector(std::optional<Staged>& staged, ExportResult& result) try {
    const fs::path path = projector_path(fs::absolute(request_.output));
    check_projector_output(run_, path, request_.overwrite);
    adapter_.check_for_pictures();
    MergedWeights weights(reader_, {}, MergeInto::Original);
    gguf_projector(weights, text_.pictures->processor(), result.type).write(staged.emplace(path).path());
    result.projector = path;
  } catch (const Error& error) {
    if (learned_from_pictures() || (error.code() != ExitCode::BadConfig && error.code() != ExitCode::BadInput)) throw;
    log::warning("no projector is written, so the export takes only text: {}", error.what());
  }

  // With a projector, older releases of Ollama cannot load some families at all.
  void accompany_model(const PromptFormat& format, const std::optional<fs::path>& projector) const {
    const fs::path model = fs::absolute(request_.output);
    if (projector) {
      log::info("For pictures in llama.cpp: llama-server -m {} --mmproj {}{}", shell_word(model),
                shell_word(*projector), picture_flags(text_.pictures->processor()));
    }
    write_modelfile(model, prompter_, format, std::nullopt, learned_from_pictures() ? projector : std::nullopt);
  }

  // The user's own GGUF file is the base, and knows nothing of the run's prompt format.
  void accompany_adapter(const PromptFormat& format) const {
    const fs::path adapter = fs::absolute(request_.output);
    const std::vector<fs::path> base = gguf_files_of(files_.folder());
    std::string command = fmt::format("llama-server -m {} --lora {}", shell_word(base.front()), shell_word(adapter));
    const std::optional<std::string> chat_template =
        format.chat_template ? format.chat_template : configured_chat_template(run_.config().prompt, text_.folder);
    const fs::path own = files_.folder() / kChatTemplateFile;
    if (chat_template && (!fs::exists(own) || read_chat_template(own) != *chat_template)) {
      const std::string path = adapter.string() + ".jinja";
      if (request_.overwrite || !fs::exists(fs::symlink_status(path))) {
        write_file(path, *chat_template);
      } else {
        log::warning("{} exists, and is left as it is. Pass --overwrite for this run's chat template.", path);
      }
      command += " --jinja --chat-template-file " + shell_word(path);
    }
    log::info("For llama.cpp: {}", command);
    if (base.size() == 1) return write_modelfile(adapter, prompter_, format, base.front());
    log::note(
        "no Modelfile is written, since Ollama takes a base in one file. Join the parts with `llama-gguf-split "
        "--merge`, and export again with --set base_model=FILE.");
  }

  void write_gguf(const fs::path& path, const PromptFormat& format, ExportResult& result) {
    if (!request_.llama_type) {
      MergedWeights weights(reader_, values_, result.into);
      return write_gguf_model(path, weights, prompter_, format, result.type);
    }
    result.kept = quantise_gguf(path, format, result.into);
    if (keeps_enough(result) || ways_to_merge().back() == result.into) return;
    const ExportResult usual = result;
    result.into = ways_to_merge().back();
    note_choice(usual, result);
    result.kept = quantise_gguf(path, format, result.into);
  }

  // Returns the share that is kept. Only llama.cpp knows its rounding, so the stored weights are read back.
  std::optional<double> quantise_gguf(const fs::path& path, const PromptFormat& format, MergeInto into) {
    const std::string type = request_.llama_type.value();
    MergedWeights weights(reader_, values_, into);
    const Staged wide(request_.output.string() + ".f16");
    write_gguf_model(wide.path(), weights, prompter_, format, StoredType::Float16);
    log::info("quantising to {} with llama-quantize", type);
    fs::remove(path);
    run_llama_quantize(wide.path(), path, type);
    if (!values_.flat.defined()) return std::nullopt;
    try {
      fs::remove(wide.path());
      run_llama_quantize(path, wide.path(), "F16", {"--allow-requantize"});
      const GgufMapping stored({wide.path()});
      const GgufTensors tensors = read_gguf(stored.parts()).tensors;
      return measure_kept(reader_, values_, into, [&](const ChangedRows& rows) {
        return read_gguf_rows(stored, tensors, setup_.architecture, rows) - rows.base;
      });
    } catch (const Error& error) {  // the exported model is still sound
      if (stop_signal() != 0) throw;
      log::warning("how much of the adapter's change is kept could not be measured: {}", error.what());
      return std::nullopt;
    }
  }

  void write_folder(const fs::path& path, const std::optional<PromptFormat>& format, const ExportResult& choice) {
    MergedWeights weights(reader_, values_, choice.into);
    FolderFormat folder{.dtype = traits_of(choice.type).dtype,
                        .chat_template = format ? format->chat_template : std::nullopt};
    if (request_.format == ExportFormat::Nf4) {
      folder.quantization = kNf4;
      folder.quantise = [&](const ModulePlace& place) { return in_nf4(weights.read(place)); };
      if (setup_.architecture.experts().count > 0)
        log::note(
            "the experts stay unquantised, as Transformers cannot read them in NF4. --format gguf makes a smaller "
            "file.");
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

}  // namespace

const char* name_of(StoredType type) { return traits_of(type).name; }

void check_request(const TrainedRun& run, const ExportRequest& request) {
  const char* of_base = request.is_gguf() ? "gguf" : "merged";
  if ((request.type == StoredType::Q8 || request.llama_type) && request.format != ExportFormat::Gguf) {
    throw ConfigError("--dtype: {} is for --format gguf. Choose float32, float16 or bfloat16.",
                      request.llama_type.value_or("q8_0"));
  }
  if (request.is_adapter() && !run.has_adapter()) {
    throw ConfigError("--format: {} is a base model, with no adapter. Pass --format {}.", run.name(), of_base);
  }
  if (request.is_gguf() && request.variant == Variant::Tuned && run.config().trainer.objective().reward_model()) {
    throw ConfigError("--format: llama.cpp has no place for a reward model's `score` head. Choose merged or nf4.");
  }
  if (request.is_adapter() && request.variant == Variant::Base) {
    throw ConfigError("--no_adapter leaves nothing for an adapter's format. Pass --format {} to write the base.",
                      of_base);
  }
  if (request.into == MergeInto::Original && request.variant == Variant::Tuned && run.fits_only_quantised_base()) {
    throw ConfigError(
        "--merge_into original: this adapter was initialised to fit only the quantised base. Leave the flag out.");
  }
  if (request.llama_type) find_llama_quantize();
}

ExportResult export_run(const TrainedRun& run, const ExportRequest& request) {
  check_output(run, request);
  return Exporter(run, request).write();
}

void merge_in_place(const TrainedRun& run) {
  const fs::path output = run.adapter_folder().parent_path() / RunDirectory::kWeights;
  ensure(output != run.adapter_folder(), "a run that merges keeps its adapter aside");
  Exporter(run, {.output = output}).write();
  log::info("The merged model is in {}", output.string());
}

}  // namespace finetune
