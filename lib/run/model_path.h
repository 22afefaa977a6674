#pragma once

#include "adapter/peft.h"
#include "config/load.h"

namespace finetune {

// What --model_path names: a run, one of its checkpoints, an adapter from PEFT, or a base model alone.
struct ModelPath {
  // Anything else is an InputError.
  explicit ModelPath(const std::string& given);

  std::optional<fs::path> run;  // its `model` folder
  std::optional<fs::path> checkpoint;
  std::optional<fs::path> adapter;  // the folder
  std::string base;                 // without a run: as for base_model, or empty if the adapter names none
  std::string name;                 // for people
};

// What a command needs of the rows.
enum class RowUse { Scoring, Prompting };

// Without a run there is no config, so unless `source` has one, it is made up from the model and from any data that
// the flags name.
ConfigSource config_without_run(const ModelPath& model, ConfigSource source, RowUse use);

// Saves a checkpoint's adapter as the run would have, had it ended there.
void save_checkpoint_adapter(const ModelPath& model, const Config& config, const Architecture& architecture,
                             const fs::path& folder);

}  // namespace finetune
