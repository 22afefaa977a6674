#include "run/trained_run.h"

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "config/dump.h"
#include "hub/hub.h"
#include "run/run_directory.h"
#include "text/tokenizer_files.h"

namespace finetune {
namespace {

bool shapes_data(const Override& change) {
  constexpr std::array kSections = {"dataset",  "training_set",  "validation_set",  "test_set",
                                    "prompt",   "preprocessing", "input_features",  "output_features",
                                    "defaults", "random_seed",   "model_parameters"};
  return std::ranges::any_of(kSections, [&](const char* section) { return change.key.starts_with(section); });
}

void note_idle_overrides(const ConfigSource& source, const Config& config) {
  const OrderedJson of_training = result_settings(config);
  for (const Override& change : source.overrides) {
    if (change.key.starts_with("adapter") || (change.key.starts_with("trainer") && of_training.contains(change.key))) {
      log::note("{}: no effect, since the adapter is already trained.", change.key);
    }
  }
}

using Kind = RowChoice::Kind;

Paths data_of(const Config& config) {
  Paths paths = config.dataset.empty() ? config.training_set : config.dataset;
  for (const DatasetConfig& dataset : config.datasets)
    paths.insert(paths.end(), dataset.path.begin(), dataset.path.end());
  return paths;
}

std::string name_of(Paths paths) {
  for (std::string& path : paths) path = fs::path(path).filename();
  return join(paths);
}

ChosenRows find_rows(const TrainedRun& run, const RowChoice& choice) {
  const Config& config = run.config();
  const bool held_out = choice.kind == Kind::HeldOut;
  if (data_of(config).empty() && config.validation_set.empty() && config.test_set.empty())
    throw ConfigError("{} has no rows of its own. Pass --dataset FILE.", run.name());
  if (choice.kind == Kind::Full) {
    return {name_of(data_of(config)), load_rows(without_held_out_sets(config), run.text(), choice.limit).examples};
  }
  // A set with a file of its own needs no other file, unless a sample was drawn from them all.
  if (!config.preprocessing.sample_size && config.preprocessing.sample_ratio == 1) {
    if (!config.test_set.empty() && (held_out || choice.kind == Kind::Test))
      return {name_of(config.test_set), run.given_set(Part::Test).first_rows(choice.limit)};
    if (!config.validation_set.empty() && (held_out || choice.kind == Kind::Validation))
      return {name_of(config.validation_set), run.given_set(Part::Validation).first_rows(choice.limit)};
  }
  const Splits splits = run.splits();
  if (choice.kind == Kind::Training) return {"the training split", splits.training.first_rows(choice.limit)};
  if (choice.kind == Kind::Test || (held_out && splits.test.size() > 0))
    return {"the test split", splits.test.first_rows(choice.limit)};
  return {"the validation split", splits.validation.first_rows(choice.limit)};
}

}  // namespace

TrainedRun::TrainedRun(const fs::path& path, ConfigSource changes, RowUse use)
    : path_(path), other_data_(!path_.run || std::ranges::any_of(changes.overrides, shapes_data)) {
  if (!path_.run) {
    changes = config_without_run(path_, changes, use);
  } else if (!changes.file.empty() || changes.text) {
    throw ConfigError("--config: this command takes the run's own config. Change its keys with --set.");
  } else {
    read_description();
    changes.file = *path_.run / RunDirectory::kHyperparameters;
  }
  if (path_.adapter && !fs::exists(*path_.adapter)) {
    throw InputError("{}: the run has saved no adapter yet. Wait for its first evaluation, or resume it.",
                     path.string());
  }
  changes.trained = true;
  // These were chosen for training, and perhaps for another machine.
  for (const char* key : {"trainer.use_gpu", "trainer.pass_tokens", "trainer.deterministic"})
    changes.overrides.insert(changes.overrides.begin(), {key, "null", "the run"});
  const auto names_data = [](const Override& change) {
    return change.key == "dataset" || change.key == "training_set";
  };
  if (std::ranges::any_of(changes.overrides, names_data)) changes.overrides.push_back({"datasets", "null", "the run"});
  const CheckedConfig checked = check_config(changes);
  config_ = checked.config;
  for (const std::string& warning : checked.warnings) log::write(log::Level::Warning, warning);
  for (const std::string& note : changes.notes) log::write(log::Level::Note, note);
  note_idle_overrides(changes, config_);
  if (!has_adapter() && config_.trainer.type == TrainerType::Reward)
    throw ConfigError("trainer.type: {} is a base model, which has no reward head. Name a reward run.", name());
  const auto names_template = [](const Override& change) {
    return (change.key + change.value).find("template_file") != std::string::npos;
  };
  if (std::ranges::none_of(changes.overrides, names_template)) use_kept_template();
}

void TrainedRun::read_description() {
  const std::optional<fs::path> run = directory();
  if (!run) return;
  const fs::path file = *run / "description.json";
  const Fields fields(read_json(file), file.string());
  if (fields.count("format_version") > RunDirectory::kVersion) {
    throw InputError("{}: its format is newer than version {}. Use a newer finetune.", file.string(),
                     RunDirectory::kVersion);
  }
  description_ = fields.json();
}

// A model with a second template for tool use keeps its pair, which no one file can replace.
void TrainedRun::use_kept_template() {
  if (!config_.prompt.chat || !path_.adapter) return;
  if (!fs::exists(*path_.adapter / kChatTemplateFile) || fs::exists(*path_.adapter / kToolTemplateFile)) return;
  config_.prompt.chat->template_file = *path_.adapter / kChatTemplateFile;
}

std::optional<fs::path> TrainedRun::directory() const {
  if (!path_.run || !fs::exists(path_.run->parent_path() / "description.json")) return std::nullopt;
  return path_.run->parent_path();
}

std::vector<fs::path> TrainedRun::files() const {
  std::vector<fs::path> files;
  if (path_.adapter) files.push_back(*path_.adapter);
  if (path_.run) files.push_back(*path_.run / RunDirectory::kHyperparameters);
  files.push_back(base(Variant::Tuned));
  if (const auto run = directory()) std::ranges::copy(RunDirectory::parts_of(*run), std::back_inserter(files));
  return files;
}

bool TrainedRun::changed_base() const { return path_.run && fs::exists(*path_.run / RunDirectory::kChangedBase); }

fs::path TrainedRun::base(Variant variant) const {
  if (variant == Variant::Tuned && changed_base()) return path_.run.value() / RunDirectory::kChangedBase;
  if (fetched_) return *fetched_;
  const Json commit = description_.value("base_model_commit", Json());
  const bool pinned = commit.is_string() && description_.value("base_model", "") == config_.base_model;
  const fs::path folder =
      fetch_model(config_.base_model, ModelFiles::All, pinned ? std::optional(commit.get<std::string>()) : std::nullopt)
          .folder;
  const std::string hash = WeightFiles(folder).fingerprint();
  if (description_.value("model_hash", hash) != hash) {
    throw InputError(
        "{}: this is not the model that the run was trained on. Name that one with --set base_model=FOLDER.",
        folder.string());
  }
  return *(fetched_ = folder);
}

Config TrainedRun::config_for(Variant variant) const {
  Config config = config_;
  config.adapter.init = LoraInit::Default;
  config.model_parameters.neftune_noise_alpha = 0;
  if (config.trainer.precision == Precision::Fp8) config.trainer.precision = Precision::Auto;
  if (variant == Variant::Tuned && changed_base()) {
    const QuantizationConfig stored =
        read_architecture(base(variant), config.model_parameters).stored_quantization.value();
    config.quantization = config.quantization.value_or(stored);
  }
  return config;
}

ModelText TrainedRun::text() const {
  const Architecture model = read_architecture(base(Variant::Tuned), config_.model_parameters);
  return {model.tokenizer.folder, model.vocabulary, model.context, description_.value("started", std::time(nullptr))};
}

std::optional<DataChange> TrainedRun::change_in(const Splits& splits) const {
  if (other_data_) return std::nullopt;
  const DataIdentity before{description_.value("data_hash", ""), description_.value("rows_hash", ""),
                            description_.value("recipe_hash", "")};
  return find_change(before, identify(splits), splits.provenance.corrections);
}

// Even one row fewer draws the split anew, which would put rows that were trained on among the held-out ones.
Splits TrainedRun::splits() const {
  Splits splits = load_splits(config_, text());
  const std::optional<DataChange> change = change_in(splits);
  if (!change) return splits;
  if (!change->by_program) {
    throw InputError(
        "{}: {} since {} was trained, so its held-out rows are no longer known. Restore it, or name the rows to use "
        "with --dataset.",
        join(data_of(config_)), change->cause, directory().value_or(path_.run.value()).string());
  }
  log::warning("these may not be the rows that training held out: {}.", change->cause);
  return splits;
}

Examples TrainedRun::given_set(Part part) const {
  const Examples rows = load_rows(config_, text(), std::nullopt, part).examples;
  const std::string name = part == Part::Test ? "test" : "validation";
  const std::string hash = rows.fingerprint();
  if (!other_data_ && description_.value("held_out_hashes", Json::object()).value(name, hash) != hash) {
    log::warning("{}: the data has changed since training, so its scores cannot be compared with the run's {} loss.",
                 join(part == Part::Test ? config_.test_set : config_.validation_set), name);
  }
  return rows;
}

std::set<int32_t> TrainedRun::taught_tokens() const {
  if (!path_.run) return {};
  const fs::path file = *path_.run / RunDirectory::kTaughtTokens;
  if (!fs::exists(file)) return {};
  return Fields(read_json(file), file.string()).get<std::set<int32_t>>("special_token_ids");
}

bool TrainedRun::had_reward_command() const { return description_.value("reward_command", false); }

Classes TrainedRun::classes() const {
  if (!config_.classifies()) return {};
  if (!path_.run)
    return find_classes(load_rows(without_held_out_sets(config_), text(), {}).examples, config_.output_feature.value());
  const fs::path file = *path_.run / RunDirectory::kClasses;
  return Fields(read_json(file), file.string()).get<Classes>("token_ids");
}

Tensor TrainedRun::reference(const AdapterLayout& layout) const {
  if (!path_.run) {
    throw ConfigError(
        "trainer.type: this objective is scored against the adapter that a run began with, and {} is no run. Set it to "
        "simpo or finetune.",
        name());
  }
  return layout.read(SafetensorsFile(*path_.run / RunDirectory::kReference / "adapter_model.safetensors"));
}

PeftAdapter TrainedRun::adapter(Variant variant, const Architecture& model) const {
  const ScalarUse scalar = config_.trainer.type == TrainerType::Reward ? ScalarUse::Reward : ScalarUse::None;
  if (variant == Variant::Base || !path_.adapter) return no_adapter(model);
  if (path_.checkpoint && !checkpoint_adapter_) {
    static int count = 0;
    checkpoint_adapter_ =
        std::make_shared<Staged>(fs::temp_directory_path() / fmt::format("finetune-adapter-{}", count++));
    save_checkpoint_adapter(path_, config_, model, checkpoint_adapter_->path());
  }
  return read_adapter(checkpoint_adapter_ ? checkpoint_adapter_->path() : *path_.adapter, model, scalar);
}

Config without_held_out_sets(Config config) {
  config.validation_set = config.test_set = {};
  return config;
}

ChosenRows choose_rows(const TrainedRun& run, const RowChoice& choice) {
  ChosenRows rows = find_rows(run, choice);
  if (rows.examples.size() == 0)
    throw InputError("{} has no rows. Pass --dataset FILE, or another --split.", rows.name);
  return rows;
}

}  // namespace finetune
