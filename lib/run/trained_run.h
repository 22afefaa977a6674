#pragma once

#include "adapter/peft.h"
#include "config/load.h"
#include "data/dataset.h"
#include "data/encode/classes.h"
#include "data/read/sources.h"
#include "run/choices.h"
#include "run/model_path.h"
#include "weights/weight_files.h"

namespace finetune {

// What a run left, to be evaluated, prompted or exported. A base model or an adapter from elsewhere stands in for one.
class TrainedRun {
 public:
  // `path` is as for ModelPath. `changes` has the flags' overrides, and a file only where there is no run.
  TrainedRun(const fs::path& path, ConfigSource changes, RowUse use = RowUse::Scoring);

  const Config& config() const { return config_; }
  const std::string& name() const { return path_.name; }
  bool has_adapter() const { return path_.adapter.has_value(); }
  bool is_checkpoint() const { return path_.checkpoint.has_value(); }
  // The files and folders that it is made of.
  std::vector<fs::path> files() const;
  // Nothing if there is no run, or its `model` folder stands alone.
  std::optional<fs::path> directory() const;
  // Whether the adapter fits only the base that the run made.
  bool changed_base() const;

  // The folder of the weights, fetched at the run's commit. Other weights than the run's are an InputError.
  fs::path base(Variant variant) const;
  // The config under which that base is held as training held it.
  Config config_for(Variant variant) const;
  ModelText text() const;
  PeftAdapter adapter(Variant variant, const Architecture& model) const;
  // As training had them. Rows that have changed since are an InputError, unless the flags ask for other data.
  Splits splits() const;
  // How these, of the config's data, differ from those that training had.
  std::optional<DataChange> change_in(const Splits& splits) const;
  // The rows of validation_set or test_set, which need no other file. If they have changed since, a warning says so.
  Examples given_set(Part part) const;
  // The special tokens that training taught.
  std::set<int32_t> taught_tokens() const;
  bool had_reward_command() const;
  // Empty unless the output is a category.
  Classes classes() const;
  // The adapter as the run began, for an objective that has a reference. A flat CPU buffer.
  Tensor reference(const AdapterLayout& layout) const;
  const fs::path& adapter_folder() const { return path_.adapter.value(); }

 private:
  void read_description();
  void use_kept_template();

  ModelPath path_;
  Json description_ = Json::object();
  Config config_;
  bool other_data_;  // is asked for
  mutable std::optional<fs::path> fetched_;
  mutable std::shared_ptr<Staged> checkpoint_adapter_;  // a temporary folder
};

struct ChosenRows {
  std::string name;  // for people
  Examples examples;
};

// The config with its dataset, or else its training set, as its only data.
Config without_held_out_sets(Config config);

// An empty choice is an InputError.
ChosenRows choose_rows(const TrainedRun& run, const RowChoice& choice);

}  // namespace finetune
