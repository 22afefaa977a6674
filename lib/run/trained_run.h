#pragma once

#include "adapter/peft.h"
#include "config/load.h"
#include "data/dataset.h"
#include "data/encode/classes.h"
#include "data/read/sources.h"
#include "data/trained_rows.h"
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
  bool is_run() const { return path_.run.has_value(); }
  bool is_checkpoint() const { return path_.checkpoint.has_value(); }
  // The files and folders that it is made of.
  std::vector<fs::path> files() const;
  // Nothing if there is no run, or its `model` folder stands alone.
  std::optional<fs::path> directory() const;
  // Whether the adapter fits only the base that the run made.
  bool changed_base() const;
  bool fits_only_quantised_base() const { return changed_base() || config_.adapter.init == LoraInit::LoftQ; }

  // The folder of the weights, fetched at the run's commit. Other weights than the run's are an InputError.
  fs::path base(Variant variant) const;
  // The config under which that base is held as training held it.
  Config config_for(Variant variant) const;
  ModelText text() const;
  PeftAdapter adapter(Variant variant, const Architecture& model) const;
  // As training had them, whatever the flags say of seeds and splits. Rows that have changed since are an InputError,
  // unless --dataset names data with splits of its own.
  Splits splits() const;
  // How these, of the config's data, differ from those that training had.
  std::optional<std::string> change_in(const Splits& splits) const;
  // Whether training drew a sample from that given set and the other files together, so that it needs them all.
  bool sampled_set(Part part) const;
  // Says so if training scored other rows under that key.
  void warn_if_changed(Part part, const Examples& rows) const;
  // Where no hashes are stored, as for an adapter alone, the config's training rows stand in; `splits` may spare
  // reading them. If nothing can tell, a warning says so.
  TrainedRows trained_rows(const Splits* splits = nullptr) const;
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
  void keep_split_of_training(const ConfigSource& changes);
  void use_kept_template(Config& config) const;

  ModelPath path_;
  Json description_ = Json::object();
  Config config_;
  std::optional<Config> as_trained_;  // without the flags that shape rows, where there is a run
  mutable std::optional<fs::path> fetched_;
  mutable std::shared_ptr<Staged> checkpoint_adapter_;  // a temporary folder
};

// The rows that were trained into what the config starts from: a run's adapter, or its merged model.
TrainedRows inherited_rows(const Config& config);
// And the special tokens that those were taught.
std::set<int32_t> inherited_tokens(const Config& config);
// From a run's `model` folder. Empty if it has no such file yet.
std::set<int32_t> read_taught_tokens(const fs::path& model);

}  // namespace finetune
