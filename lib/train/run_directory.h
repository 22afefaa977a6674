#pragma once

#include <optional>
#include <string>

#include "base/files.h"

namespace finetune {

// The folder that a run writes, held by one run at a time.
class RunDirectory {
 public:
  static constexpr int kVersion = 1;
  // In its `model` folder.
  static constexpr const char* kHyperparameters = "model_hyperparameters.json";
  static constexpr const char* kWeights = "model_weights";
  static constexpr const char* kAdapterIfMerged = "adapter";  // Transformers would apply it again beside merged weights
  static constexpr const char* kChangedBase = "base";

  // Makes parent/name, or the first of name_0, name_1... that does not exist. Runs started at once get different ones.
  static fs::path make_new(const fs::path& parent, const std::string& name);
  // Removes a folder that no run has written in.
  static void remove_if_unused(const fs::path& path);

  // A folder that another run is using, or that holds a run and is not to be resumed, is a ConfigError.
  RunDirectory(const fs::path& path, bool resume, bool merges);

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
