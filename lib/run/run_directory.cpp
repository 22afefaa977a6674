#include "run/run_directory.h"

#include <algorithm>
#include <thread>

#include "base/log.h"
#include "base/sha256.h"
#include "report/report.h"
#include "text/tokenizer_files.h"

namespace finetune {
namespace {

constexpr const char* kLockFile = ".lock";
constexpr const char* kAdapterFile = "adapter_model.safetensors";
constexpr const char* kSamplesFile = "samples.json";

// A dangling link counts as present. Any error but absence throws.
bool is_present(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

// A run writes description.json first, so without that file nothing in the folder belongs to a run. Ludwig writes a
// file of the same name, but with no model hash.
bool describes_a_run(const fs::path& file) {
  if (!is_present(file)) return false;
  try {
    return Json::parse(read_file(file, 16, "a run's description"), nullptr, /*allow_exceptions=*/false)
        .contains("model_hash");
  } catch (const InputError& error) {
    throw MachineError("{}", error.what());
  }
}

// A run that was killed a moment ago may still hold the lock.
std::optional<FileLock> lock_soon(const fs::path& path) {
  std::optional<FileLock> lock = FileLock::try_acquire(path);
  for (int attempt = 0; !lock && attempt < 20; ++attempt) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    lock = FileLock::try_acquire(path);
  }
  return lock;
}

// A kill during a write leaves a file named NAME.PID.partial.
void remove_partial_files(const fs::path& folder) {
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder, absent)) {
    const std::string number = entry.path().stem().extension();
    const bool numbered = number.size() > 1 && number.find_first_not_of("0123456789", 1) == std::string::npos;
    if (numbered && entry.path().extension() == ".partial") fs::remove_all(entry.path());
  }
}

}  // namespace

fs::path RunDirectory::make_new(const fs::path& wanted) {
  make_directories(wanted.parent_path());
  for (int64_t suffix = -1;; ++suffix) {
    const fs::path path = suffix < 0 ? wanted.string() : fmt::format("{}_{}", wanted.string(), suffix);
    std::error_code error;
    if (fs::create_directory(path, error)) return path;
    if (error && error != std::errc::file_exists)
      throw MachineError("{}: cannot make the folder: {}. Choose another --output_directory.", path.string(),
                         error.message());
  }
}

NewDirectory::~NewDirectory() {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(path, ignored))
    if (entry.path().filename() != kLockFile) return;
  fs::remove(path / kLockFile, ignored);
  fs::remove(path, ignored);
}

RunDirectory::RunDirectory(const fs::path& path, bool resume, bool merges)
    : path_(fs::weakly_canonical(fs::absolute(path))), merges_(merges) {
  make_directories(path_);
  lock_ = lock_soon(path_ / kLockFile);
  if (!lock_) {
    throw ConfigError("{}: another run is writing there. Wait for that run, or choose another --run_directory.",
                      path_.string());
  }
  if (!describes_a_run(description())) {
    for (const fs::path& part : parts_of(path_)) {
      if (!is_present(part)) continue;
      throw ConfigError(
          "{}: a run would replace {}, which no run of finetune is known to have written. Move that path, or "
          "choose another --run_directory.",
          path_.string(), part.lexically_relative(path_).string());
    }
    return;
  }
  if (!resume) {
    throw ConfigError(
        "{}: the folder already holds a run. Pass --resume to continue the run, or choose another --run_directory.",
        path_.string());
  }
  for (const fs::path& folder : {path_, model(), adapter(), checkpoints()}) remove_partial_files(folder);
}

std::vector<fs::path> RunDirectory::parts_of(const fs::path& run) {
  std::vector<fs::path> parts;
  for (const char* name :
       {"description.json", "config.yaml", "metrics.jsonl", "training_statistics.json", "summary.json", "report.html",
        "mlflow.json", kFirstEvaluation, kLaterEvaluations, kAnswerScores, kSamplesFile}) {
    parts.push_back(run / name);
  }
  for (const char* name : {kHyperparameters, kWeights, kAdapterIfMerged, kChangedBase, kTaughtTokens, kReference,
                           kClasses, kTrainedRows, kChatTemplateFile, "training_checkpoints", "logs"}) {
    parts.push_back(run / "model" / name);
  }
  return parts;
}

// The copy in `model` comes first, since the adapter's copy may be wrapped in the run's prompt format. The adapter's
// copy is unwrapped where it is the only one. A model with a second template, for tool use, keeps its own two.
std::optional<fs::path> RunDirectory::kept_template(const fs::path& model, const fs::path& adapter) {
  if (fs::exists(adapter / kToolTemplateFile)) return std::nullopt;
  for (const fs::path& file : {model / kChatTemplateFile, adapter / kChatTemplateFile})
    if (fs::exists(file)) return file;
  return std::nullopt;
}

void RunDirectory::set_aside_unless_resumable(const fs::path& run) {
  const fs::path model = run / "model";
  const bool has_adapter = is_present(model / kWeights) || is_present(model / kAdapterIfMerged);
  if (!has_adapter || is_present(model / "training_checkpoints") || !describes_a_run(run / "description.json")) return;
  const fs::path aside = make_new(run / "failed");
  make_directories(aside / "model");
  std::vector<fs::path> parts = parts_of(run);
  std::ranges::reverse(parts);  // description.json moves last, since it proves that the other files are a run's
  for (const fs::path& part : parts)
    if (is_present(part)) rename_durably(part, aside / part.lexically_relative(run));
  log::note("{} failed before its first checkpoint, and starts anew. Its earlier files are now in {}.", run.string(),
            aside.string());
}

std::optional<Checkpoint> RunDirectory::resume_point() const {
  if (std::optional<Checkpoint> latest = latest_checkpoint(checkpoints())) return latest;
  for (const fs::path& result : {path_ / "summary.json", model() / kWeights, model() / kAdapterIfMerged}) {
    if (!is_present(result) || (fs::is_directory(result) && fs::is_empty(result))) continue;
    throw ConfigError(
        "{}: the run has no checkpoint to resume from, and starting afresh would replace {}. Choose another "
        "--run_directory; adapter.pretrained_adapter_weights trains an adapter further.",
        path_.string(), result.lexically_relative(path_).string());
  }
  log::note("{} has no checkpoint, so the run starts afresh.", path_.string());
  fs::remove_all(changed_base());  // left by a run that died; the new adapter may not fit it
  return std::nullopt;
}

void RunDirectory::forget_results_unless(const std::function<std::string()>& new_sha256) const {
  std::vector<fs::path> results = evaluation_files(path_);
  std::ranges::copy(answer_score_files(path_), std::back_inserter(results));
  if (is_present(path_ / kSamplesFile)) results.push_back(path_ / kSamplesFile);
  if (results.empty()) return;
  const fs::path file = adapter() / kAdapterFile;
  if (is_present(file) && sha256(MappedFile(file).bytes()) == new_sha256()) return;
  for (const fs::path& result : results) fs::remove(result);
}

}  // namespace finetune
