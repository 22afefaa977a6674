#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "run/checkpoints.h"

namespace finetune {

// The folder that a run writes, held by one run at a time. It alone decides what state that folder is in, and replaces
// nothing that it cannot prove to be the run's own and unfinished.
class RunDirectory {
 public:
  static constexpr int kVersion = 1;
  // In its `model` folder.
  static constexpr const char* kHyperparameters = "model_hyperparameters.json";
  static constexpr const char* kWeights = "model_weights";
  static constexpr const char* kAdapterIfMerged = "adapter";  // Transformers would apply it again beside merged weights
  static constexpr const char* kChangedBase = "base";
  static constexpr const char* kReference = "reference_adapter";
  static constexpr const char* kClasses = "classes.json";
  static constexpr const char* kTaughtTokens = "taught_tokens.json";
  static constexpr const char* kTrainedRows = "trained_rows.bin";  // kept apart from the adapter, which people share

  // Makes parent/name, or the first of name_0, name_1... that does not exist. Runs started at once get different ones.
  static fs::path make_new(const fs::path& parent, const std::string& name);
  // Removes a folder that no run has written in.
  static void remove_if_unused(const fs::path& path);

  // The files and folders that a run writes there, whether or not it has yet.
  static std::vector<fs::path> parts_of(const fs::path& run);

  // The run's copy of the chat template that its rows went through, if it has one. `adapter` is in `model`.
  static std::optional<fs::path> kept_template(const fs::path& model, const fs::path& adapter);
  // If the run has an adapter but no checkpoint, moves what it wrote into a folder inside it, so that it can start
  // anew.
  static void set_aside_unless_resumable(const fs::path& run);

  // A ConfigError if another run is using the folder, if it holds a run and is not to be resumed, or if it holds no run
  // but has files that a run would replace.
  RunDirectory(const fs::path& path, bool resume, bool merges);

  // Where the run is to go on from; or nothing, if it starts afresh. An adapter with no checkpoint is a ConfigError.
  std::optional<Checkpoint> resume_point() const;
  // Call it before the adapter is saved. Scores and samples are of the adapter that is there, and go if that changes.
  void forget_results_unless(const std::function<std::string()>& new_sha256) const;

  const fs::path& path() const { return path_; }
  fs::path description() const { return path_ / "description.json"; }
  fs::path adapter() const { return path_ / "model" / (merges_ ? kAdapterIfMerged : kWeights); }
  fs::path changed_base() const { return path_ / "model" / kChangedBase; }
  fs::path checkpoints() const { return path_ / "model" / "training_checkpoints"; }

 private:
  fs::path path_;
  bool merges_;
  std::optional<FileLock> lock_;
};

}  // namespace finetune
