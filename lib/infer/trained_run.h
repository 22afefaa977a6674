#pragma once

#include "config/load.h"
#include "data/dataset.h"
#include "infer/choices.h"
#include "model/peft.h"
#include "model/weight_files.h"

namespace finetune {

// What a run left, to be evaluated, prompted or exported.
class TrainedRun {
 public:
  // `path` is a run directory, its `model` folder or its adapter's. `changes` has the flags' overrides and no file.
  TrainedRun(const fs::path& path, ConfigSource changes);

  const Config& config() const { return config_; }
  // Nothing if the `model` folder stands alone.
  std::optional<fs::path> directory() const;
  // Whether the adapter fits only the base that the run made.
  bool changed_base() const { return fs::exists(own_base_); }

  // The folder of the weights, fetched at the run's commit. Other weights than the run's are an InputError.
  fs::path base(Variant variant) const;
  // The config under which that base is held as training held it.
  Config config_for(Variant variant) const;
  ModelText text() const;
  PeftAdapter adapter(Variant variant, const Architecture& model) const;
  // As training had them. Rows that have changed since are an InputError, unless the flags ask for other data.
  Splits splits() const;
  const fs::path& adapter_folder() const { return adapter_; }

 private:
  fs::path model_;
  fs::path adapter_;
  fs::path own_base_;
  Json description_ = Json::object();
  Config config_;
  bool other_data_;  // is asked for
  mutable std::optional<fs::path> fetched_;
};

}  // namespace finetune
