#include "config/config.h"

namespace finetune {

Paths Config::data_paths() const {
  Paths paths = dataset.empty() ? training_set : dataset;
  for (const DatasetConfig& own : datasets) paths.insert(paths.end(), own.path.begin(), own.path.end());
  return paths;
}

Config Config::without_held_out_sets() const {
  Config result = *this;
  result.validation_set = result.test_set = {};
  return result;
}

// A dataset with features of its own has its own prompt too, if only an empty one.
Config Config::for_dataset(size_t index) const {
  const DatasetConfig& own = datasets.at(index);
  Config result = *this;
  const bool holds_out = !validation_set.empty() || !test_set.empty();
  result.datasets.clear();
  result.validation_set = result.test_set = {};
  (holds_out ? result.training_set : result.dataset) = own.path;
  if (own.sample_size) {
    result.preprocessing.sample_size = own.sample_size;
    result.preprocessing.sample_ratio = 1;
  }
  const bool own_features = own.input_feature || own.output_feature;
  if (own_features || !own.prompt.needs_features()) {
    result.input_feature = own.input_feature;
    result.output_feature = own.output_feature;
  }
  if (own_features || !own.prompt.empty()) result.prompt = own.prompt;
  return result;
}

}  // namespace finetune
