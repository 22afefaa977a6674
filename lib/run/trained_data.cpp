// The members of TrainedRun that know which rows training had, and in which splits.

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "config/dump.h"
#include "config/former_defaults.h"
#include "data/identity.h"
#include "run/run_directory.h"
#include "run/trained_run.h"

namespace finetune {
namespace {

bool shapes_rows(const Override& change) {
  constexpr std::array kKeys = {"dataset",
                                "training_set",
                                "validation_set",
                                "test_set",
                                "prompt",
                                "preprocessing",
                                "input_features",
                                "output_features",
                                "defaults",
                                "random_seed",
                                "model_parameters",
                                "trainer.type",
                                "trainer.rejected_column",
                                "trainer.label_column"};
  return std::ranges::any_of(kKeys, [&](const char* key) { return change.key.starts_with(key); });
}

const Paths& given_set(const Config& config, Part part) {
  return part == Part::Test ? config.test_set : config.validation_set;
}

// The `model` folder of the run whose adapter or merged model this is.
std::optional<fs::path> run_that_made(const fs::path& weights) {
  if (!fs::is_directory(weights)) return std::nullopt;
  const fs::path folder = fs::canonical(weights);
  const bool named = folder.filename() == RunDirectory::kWeights || folder.filename() == RunDirectory::kAdapterIfMerged;
  return named && fs::exists(folder.parent_path() / RunDirectory::kHyperparameters)
             ? std::optional(folder.parent_path())
             : std::nullopt;
}

TrainedRows rows_inherited_by(const Config& config, const std::optional<fs::path>& own) {
  TrainedRows rows;
  ConfigSource reading;  // for a run whose hashes have to come from its files
  if (const auto& name = config.preprocessing.encoding)
    reading.overrides.push_back({"preprocessing.encoding", *name, "the config", /*literal=*/true});
  const std::optional<std::string>& adapter = config.adapter.pretrained_adapter_weights;
  for (const std::string& start : {config.base_model, adapter.value_or("")}) {
    if (const auto run = run_that_made(start); run && run != own) {
      rows.add(TrainedRun(*run, reading).trained_rows());
    } else if (start == adapter) {
      log::note(
          "{} is not in a run's folder, so the rows that it was trained on cannot be kept out of held-out scores.",
          start);
    }
  }
  return rows;
}

}  // namespace

void TrainedRun::keep_split_of_training(const ConfigSource& changes) {
  ConfigSource stored = changes;
  std::erase_if(stored.overrides, shapes_rows);
  Config& trained = as_trained_.emplace(check_config(stored).config);
  use_kept_template(trained);
  Json absent = Json::object();
  const Json settings = read_json(changes.file);
  const Json former = former_defaults(Json::object());
  for (const auto& [key, value] : former.items()) {
    if (!settings.contains(Json::json_pointer("/" + join(split(key, '.'), "/")))) absent[key] = value;
  }
  for (Config* config : {&trained, &config_}) replace_defaults(*config, absent);

  // A flag may say how the files are read. The seed that it gives is for sampling answers.
  PreprocessingConfig& own = trained.preprocessing;
  PreprocessingConfig& asked = config_.preprocessing;
  own.encoding = asked.encoding;
  own.split.seed = trained.split_seed();
  trained.random_seed = config_.random_seed;
  asked.split = own.split;
  asked.sample_ratio = own.sample_ratio;
  asked.sample_size = own.sample_size;
}

std::optional<std::string> TrainedRun::change_in(const Splits& splits) const {
  const DataIdentity before{description_.value("data_hash", ""), description_.value("rows_hash", ""),
                            description_.value("recipe_hash", "")};
  return find_change(before, description_.value("started", std::time_t{0}), splits);
}

// Even one row fewer would draw the split anew. So the data is read as training read it, and checked; only then do
// flags shape its tokens.
Splits TrainedRun::splits() const {
  if (!as_trained_) return load_splits(config_, text());
  Config own = *as_trained_;
  const bool elsewhere = config_.data_paths() != own.data_paths();
  if (elsewhere)
    std::tie(own.dataset, own.training_set, own.datasets) =
        std::tie(config_.dataset, config_.training_set, config_.datasets);
  Splits splits = load_splits(own, text());
  const std::string paths = join(own.data_paths());
  if (const auto change = change_in(splits); change && (splits.provenance.drawn || !elsewhere)) {
    throw InputError("{}: {} since {} was trained, so its splits are no longer known. {}", paths, *change,
                     directory().value_or(path_.run.value()).string(),
                     elsewhere ? "Leave out --split." : "Restore it, or name the rows to use with --dataset.");
  }

  Config asked = config_;
  std::tie(asked.validation_set, asked.test_set) = std::tie(own.validation_set, own.test_set);
  const auto template_of = [](const Config& config) {
    const ChatConfig chat = config.prompt.chat.value_or(ChatConfig());
    return std::pair(chat.template_file, chat.template_text);
  };
  if (result_settings(asked) == result_settings(own) && template_of(asked) == template_of(own)) return splits;
  Splits reshaped = load_splits(asked, text());
  if (reshaped.provenance.split == splits.provenance.split) return reshaped;
  throw ConfigError(
      "--set: it changes which rows of {} are used, which would draw the splits anew. Remove it, or name the rows to "
      "use with --dataset.",
      paths);
}

bool TrainedRun::sampled_set(Part part) const {
  const bool samples = config_.preprocessing.sample_size || config_.preprocessing.sample_ratio < 1;
  return samples && given_set(config_, part) == given_set(as_trained_.value_or(config_), part);
}

void TrainedRun::warn_if_changed(Part part, const Examples& rows) const {
  const std::string name = part == Part::Test ? "test" : "validation";
  const std::string hash = rows.fingerprint();
  if (!as_trained_ || given_set(config_, part) != given_set(*as_trained_, part)) return;
  if (description_.value("held_out_hashes", Json::object()).value(name, hash) == hash) return;
  log::warning(
      "{}: the data has changed since training, or gives other tokens, so its scores cannot be compared with the run's "
      "{} loss.",
      join(given_set(config_, part)), name);
}

TrainedRows TrainedRun::trained_rows(const Splits* splits) const {
  if (path_.run && fs::exists(*path_.run / RunDirectory::kTrainedRows)) {
    const fs::path file = *path_.run / RunDirectory::kTrainedRows;
    return TrainedRows::parse(read_file(file), file.string());
  }
  const Config& config = as_trained_ ? *as_trained_ : config_;
  if (!has_adapter() || config.data_paths().empty()) return {};
  TrainedRows rows = rows_inherited_by(config, path_.run);
  std::optional<std::string> obstacle;
  try {
    const auto is_pipe = [](const std::string& path) { return path == "-" || path.starts_with("/dev/"); };
    if (splits == nullptr && std::ranges::any_of(config.data_paths(), is_pipe))
      throw InputError("it came from a pipe.");
    const Splits own = splits != nullptr && !change_in(*splits) ? *splits : load_splits(config, text());
    obstacle = change_in(own);
    if (!obstacle) rows.add(own.training, rows_in_training(config, own.training));
  } catch (const Error& error) {
    obstacle = error.what();
  }
  if (obstacle) {
    log::warning(
        "{} stored no hashes of its training rows, and its data cannot give them, so they cannot be left out: {}",
        name(), *obstacle);
  }
  return rows;
}

TrainedRows inherited_rows(const Config& config) { return rows_inherited_by(config, std::nullopt); }

std::set<int32_t> inherited_tokens(const Config& config) {
  std::set<int32_t> tokens;
  for (const std::string& start : {config.base_model, config.adapter.pretrained_adapter_weights.value_or("")}) {
    if (const auto run = run_that_made(start)) tokens.merge(read_taught_tokens(*run));
  }
  return tokens;
}

}  // namespace finetune
