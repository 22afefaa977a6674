// The members of TrainedRun that concern the data: which rows training had, and in which splits.

#include "base/log.h"
#include "base/strings.h"
#include "config/dump.h"
#include "run/parent.h"
#include "run/run_directory.h"
#include "run/trained_run.h"

namespace finetune {
namespace {

bool shapes_rows(const Override& change) {
  const std::vector<std::string> keys = split(
      "dataset training_set validation_set test_set prompt preprocessing input_features output_features defaults "
      "random_seed model_parameters trainer.type trainer.rejected_column trainer.label_column",
      ' ');
  return std::ranges::any_of(keys, [&](const std::string& key) { return change.key.starts_with(key); });
}

// `own` is the `model` folder of the run that has this config, which must not inherit from itself.
TrainedRows inherited_rows(const Config& config, const std::optional<fs::path>& own) {
  TrainedRows rows;
  const std::optional<std::string>& adapter = config.adapter.pretrained_adapter_weights;
  for (const std::string& start : {config.base_model, adapter.value_or("")}) {
    if (const auto folder = run_that_made(start); folder && folder != own) {
      TrainedRun run(*folder, {});
      run.use_encoding(config.preprocessing.encoding);  // for a run whose hashes must come from its data files
      rows.add(run.trained_rows());
    } else if (start == adapter) {
      log::note(
          "{} is not in a run's folder, so the rows that it was trained on cannot be kept out of held-out scores.",
          start);
    }
  }
  return rows;
}

std::optional<TrainedRows> read_trained_rows(const std::optional<fs::path>& model) {
  if (!model || !fs::exists(*model / RunDirectory::kTrainedRows)) return std::nullopt;
  const fs::path file = *model / RunDirectory::kTrainedRows;
  return TrainedRows::parse(read_file(file), file.string());
}

std::set<int32_t> read_taught_tokens(const std::optional<fs::path>& model) {
  if (!model || !fs::exists(*model / RunDirectory::kTaughtTokens)) return {};
  const fs::path file = *model / RunDirectory::kTaughtTokens;
  return Fields(read_json(file), file.string()).get<std::set<int32_t>>("special_token_ids");
}

std::string file_names(Paths paths) {
  for (std::string& path : paths) path = fs::path(path).filename();
  return join(paths);
}

ChosenRows untrained_rows(const std::string& name, const Examples& all, const TrainedRows& trained) {
  const Examples others = trained.others_among(all);
  const int64_t left_out = all.count_rows() - others.count_rows();
  if (left_out == 0) return {name, all};
  if (others.size() == 0) {
    throw InputError(
        "{}: the run was trained on every one of these {} rows, so none is left to score. Name other rows with "
        "--dataset, or ask for the training rows with --split train.",
        name, left_out);
  }
  log::note("{}: {} of the {} rows were trained on, and are left out.", name, left_out, all.count_rows());
  return {name, others, left_out};
}

}  // namespace

void TrainedRun::keep_split_of_training(const ConfigSource& flags) {
  ConfigSource stored = flags;
  std::erase_if(stored.overrides, shapes_rows);
  as_trained_ = check_config(stored).config;
  use_kept_template(as_trained_);
  Json absent = Json::object();
  const Json settings = read_json(flags.file);
  const Json former = former_defaults(Json::object());
  for (const auto& [key, value] : former.items())
    if (!settings.contains(pointer_to(key))) absent[key] = value;
  for (Config* config : {&as_trained_, &config_}) replace_defaults(*config, absent);

  // Flags may change the encoding, but not the split. A seed from a flag affects only the sampling of answers.
  PreprocessingConfig& own = as_trained_.preprocessing;
  PreprocessingConfig& asked = config_.preprocessing;
  own.encoding = asked.encoding;
  own.split.seed = as_trained_.split_seed();
  as_trained_.random_seed = config_.random_seed;
  asked.split = own.split;
  asked.sample_ratio = own.sample_ratio;
  asked.sample_size = own.sample_size;
}

std::optional<std::string> TrainedRun::change_in(const Splits& splits) const {
  const DataIdentity before{description_.value("data_hash", ""), description_.value("rows_hash", ""),
                            description_.value("recipe_hash", "")};
  return find_change(before, description_.value("started", std::time_t{0}), splits);
}

// One row fewer would draw another split. So the data is first read as training read it, and checked, and only then
// tokenised as the flags ask. Changed rows are an InputError, unless --dataset names data with splits of its own.
Splits TrainedRun::load_training_splits() const {
  if (!path_.run) return load_splits(config_, text());
  Config own = as_trained_;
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
    return std::tuple(chat.template_file, chat.template_text, chat.template_from);
  };
  if (result_settings(asked) == result_settings(own) && template_of(asked) == template_of(own)) return splits;
  Splits reshaped = load_splits(asked, text());
  if (reshaped.provenance.split == splits.provenance.split) return reshaped;
  throw ConfigError(
      "--set: the override changes which rows of {} are used, which would draw the splits anew. Remove the override, "
      "or "
      "name the rows to use with --dataset.",
      paths);
}

ChosenRows TrainedRun::find_rows(RowChoice::Kind kind) const {
  using Kind = RowChoice::Kind;
  if (config_.data_paths().empty() && config_.validation_set.empty() && config_.test_set.empty())
    throw ConfigError("{} has no rows of its own. Pass --dataset FILE.", name());
  if (kind == Kind::Full) {
    const Examples all = load_rows(config_.without_held_out_sets(), text(), {}).examples;
    return untrained_rows(file_names(config_.data_paths()), all, path_.run ? trained_rows() : TrainedRows());
  }
  // A given set can be read alone, unless training drew one sample from that set and the other files together.
  const bool sampled = config_.preprocessing.sample_size || config_.preprocessing.sample_ratio < 1;
  for (const auto& [own_kind, part, split, set] :
       {std::tuple{Kind::Test, Part::Test, "test", &Config::test_set},
        {Kind::Validation, Part::Validation, "validation", &Config::validation_set}}) {
    const Paths& paths = config_.*set;
    const bool of_training = paths == as_trained_.*set;
    if (paths.empty() || (kind != Kind::HeldOut && kind != own_kind) || (sampled && of_training)) continue;
    const Examples all = load_rows(config_, text(), {}, part).examples;
    ChosenRows rows = untrained_rows(file_names(paths), all, trained_rows());
    const std::string hash = rows.examples.fingerprint();
    if (of_training && description_.value("held_out_hashes", Json::object()).value(split, hash) != hash) {
      log::warning(
          "{}: the data has changed since training, or gives other tokens, so its scores cannot be compared with the "
          "run's {} loss.",
          join(paths), split);
    }
    return rows;
  }
  const Splits splits = load_training_splits();
  if (kind == Kind::Training) return {"the training split", splits.training};
  if (kind == Kind::Test || (kind == Kind::HeldOut && splits.test.size() > 0))
    return untrained_rows("the test split", splits.test, trained_rows(&splits));
  return untrained_rows("the validation split", splits.validation, trained_rows(&splits));
}

ChosenRows TrainedRun::choose_rows(const RowChoice& choice) const {
  ChosenRows rows = find_rows(choice.kind);
  if (rows.examples.size() == 0)
    throw InputError("{} has no rows. Pass --dataset FILE, or another --split.", rows.name);
  rows.examples = rows.examples.first_rows(choice.limit);
  return rows;
}

TrainedRows TrainedRun::trained_rows(const Splits* splits) const {
  if (auto stored = read_trained_rows(path_.run)) return *std::move(stored);
  const Config& config = as_trained_;
  if (!has_adapter() || config.data_paths().empty()) return {};
  TrainedRows rows = inherited_rows(config, path_.run);
  std::optional<std::string> obstacle;
  try {
    const auto is_pipe = [](const std::string& path) { return path == "-" || path.starts_with("/dev/"); };
    if (splits == nullptr && std::ranges::any_of(config.data_paths(), is_pipe))
      throw InputError("the data came from a pipe.");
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

std::set<int32_t> TrainedRun::taught_tokens() const { return read_taught_tokens(path_.run); }

TrainingHistory read_history(const Config& config, const std::optional<fs::path>& resumed) {
  std::optional<TrainedRows> stored = read_trained_rows(resumed);
  TrainingHistory history{stored ? *std::move(stored) : inherited_rows(config, {}), read_taught_tokens(resumed)};
  for (const std::string& start : {config.base_model, config.adapter.pretrained_adapter_weights.value_or("")})
    history.taught_tokens.merge(read_taught_tokens(run_that_made(start)));
  return history;
}

}  // namespace finetune
