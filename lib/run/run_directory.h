#pragma once

#include "run/checkpoints.h"

namespace finetune {

// The folder that a run writes, locked by one run at a time. This class alone decides what state the folder is in,
// and replaces only unfinished files that provably belong to the run.
class RunDirectory {
 public:
  static constexpr int kVersion = 1;
  // In the run's `model` folder.
  static constexpr const char* kHyperparameters = "model_hyperparameters.json";
  static constexpr const char* kWeights = "model_weights";
  static constexpr const char* kAdapterIfMerged = "adapter";  // Transformers would apply it again beside merged weights
  static constexpr const char* kChangedBase = "base";
  static constexpr const char* kReference = "reference_adapter";
  static constexpr const char* kClasses = "classes.json";
  static constexpr const char* kTaughtTokens = "taught_tokens.json";
  static constexpr const char* kTrainedRows = "trained_rows.bin";  // kept apart from the adapter, which people share

  // Makes the first of PATH, PATH_0, PATH_1... that does not exist. Runs that start at once get different folders.
  static fs::path make_new(const fs::path& wanted);
  // The files and folders that a run may write, whether or not they exist yet.
  static std::vector<fs::path> parts_of(const fs::path& run);
  // The run's copy, if any, of the chat template that rendered its rows. `adapter` is in `model`.
  static std::optional<fs::path> kept_template(const fs::path& model, const fs::path& adapter);
  // If the run has an adapter but no checkpoint, moves its files into the subfolder `failed`, so it can start anew.
  static void set_aside_unless_resumable(const fs::path& run);

  // A ConfigError if another run is using the folder, if it holds a run and is not to be resumed, or if it holds no run
  // but has files that a run would replace.
  RunDirectory(const fs::path& path, bool resume, bool merges);

  // The checkpoint to resume from, or nothing for a fresh start. An adapter with no checkpoint is a ConfigError.
  std::optional<Checkpoint> resume_point() const;
  // Call before saving the adapter: removes the stored scores and samples if the saved adapter is about to change.
  void forget_results_unless(const std::function<std::string()>& new_sha256) const;

  const fs::path& path() const { return path_; }
  fs::path model() const { return path_ / "model"; }
  fs::path description() const { return path_ / "description.json"; }
  fs::path adapter() const { return model() / (merges_ ? kAdapterIfMerged : kWeights); }
  fs::path changed_base() const { return model() / kChangedBase; }
  fs::path checkpoints() const { return model() / "training_checkpoints"; }

 private:
  fs::path path_;
  bool merges_;
  std::optional<FileLock> lock_;
};

// A folder from RunDirectory::make_new. The destructor removes the folder unless a run has written there.
struct NewDirectory {
  explicit NewDirectory(const fs::path& wanted) : path(RunDirectory::make_new(wanted)) {}
  NewDirectory(const NewDirectory&) = delete;
  NewDirectory& operator=(const NewDirectory&) = delete;
  ~NewDirectory();

  fs::path path;
};

}  // namespace finetune
