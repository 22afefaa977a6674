#pragma once

#include "adapter/peft.h"
#include "config/load.h"
#include "data/dataset.h"
#include "data/encode/classes.h"
#include "data/identity.h"
#include "data/read/sources.h"
#include "run/choices.h"
#include "weights/weight_files.h"

namespace finetune {

// What --model_path names: a run, one of its checkpoints, an adapter from PEFT, or a base model alone.
struct ModelPath {
  // Any other path is an InputError.
  explicit ModelPath(const std::string& given);

  std::optional<fs::path> run;  // the run's `model` folder
  std::optional<fs::path> checkpoint;
  std::optional<fs::path> adapter;  // the folder
  std::string base;                 // without a run: as for base_model, or empty if the adapter names none
  std::string name;                 // for messages
};

// What a command needs of the rows.
enum class RowUse { Scoring, Prompting };

struct ChosenRows {
  std::string name;  // for messages
  Examples examples;
  int64_t left_out = 0;  // rows that were trained on
};

// A run's results, opened to be evaluated, prompted or exported. A base model or a PEFT adapter can stand in for a run.
class TrainedRun {
 public:
  // `path` is as for ModelPath, or a sweep. `flags` has the user's overrides, and a config only where `path` is not a
  // run.
  TrainedRun(const fs::path& path, ConfigSource flags, RowUse use = RowUse::Scoring);

  // Whether a flag sets or removes this key, given in full or by its last parts.
  bool overrides(std::string_view key) const;
  void decode_greedily();
  void use_encoding(const std::optional<std::string>& encoding);  // for the data files; unset keeps the run's own

  const Config& config() const { return config_; }
  const std::string& name() const { return path_.name; }
  bool has_adapter() const { return path_.adapter.has_value(); }
  bool is_checkpoint() const { return path_.checkpoint.has_value(); }
  bool had_reward_command() const { return description_.value("reward_command", false); }
  bool fits_only_quantised_base() const { return changed_base() || config_.adapter.init == LoraInit::LoftQ; }
  const fs::path& adapter_folder() const { return path_.adapter.value(); }
  // Every file and folder that the model needs, or that the run wrote.
  std::vector<fs::path> files() const;
  // Nothing if there is no run, or if its `model` folder stands alone.
  std::optional<fs::path> directory() const;

  // The folder of the weights, fetched at the run's commit. Weights that differ from the run's are an InputError.
  fs::path base(Variant variant) const;
  // The config that loads the base with training's quantisation.
  Config config_for(Variant variant) const;
  ModelText text() const;  // always with the same set of pictures
  PeftAdapter adapter(Variant variant, const Architecture& model) const;
  // The folder of the adapter that the run started from, if any. One that is gone gets a note.
  std::optional<fs::path> parent() const;
  // The adapter as the run began, for an objective that has a reference model. A flat CPU buffer.
  Tensor reference(const AdapterLayout& layout) const;
  // Empty unless the output is a category.
  Classes classes() const;

  // The rest concern the data, and are in trained_data.cpp.

  // Leaves trained rows out of every choice but the training split. An empty result is an InputError.
  ChosenRows choose_rows(const RowChoice& choice) const;
  // How these splits of the config's data differ from training's, in words.
  std::optional<std::string> change_in(const Splits& splits) const;
  // Where no hashes are stored, as for an adapter alone, the config's training rows stand in; `splits` saves reading
  // them again. Warns if the trained rows cannot be known.
  TrainedRows trained_rows(const Splits* splits = nullptr) const;
  // The special tokens that training taught.
  std::set<int32_t> taught_tokens() const;

 private:
  // Whether the adapter fits only a base that the run itself wrote.
  bool changed_base() const;
  void keep_split_of_training(const ConfigSource& flags);
  void use_kept_template(Config& config) const;
  Splits load_training_splits() const;
  ChosenRows find_rows(RowChoice::Kind kind) const;

  ModelPath path_;
  Json description_ = Json::object();
  std::set<std::string> overridden_;
  Config config_;
  Config as_trained_;  // for a run, without the flags that shape rows; otherwise equal to config_
  mutable std::optional<fs::path> fetched_;
  mutable std::shared_ptr<PictureSet> pictures_;
  mutable std::shared_ptr<Staged> checkpoint_adapter_;  // a temporary folder
};

// What an adapter has learned from before training starts or resumes.
struct TrainingHistory {
  TrainedRows rows;
  std::set<int32_t> taught_tokens;
};

// Collects from the runs whose adapter or merged model the config starts from, and from a resumed run's `model` folder.
TrainingHistory read_history(const Config& config, const std::optional<fs::path>& resumed = {});

}  // namespace finetune
