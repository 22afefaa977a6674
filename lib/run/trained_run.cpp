#include "run/trained_run.h"

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "config/dump.h"
#include "hub/hub.h"
#include "run/prompt_format.h"
#include "run/run_directory.h"
#include "text/tokenizer_files.h"

namespace finetune {
namespace {

void note_idle_overrides(const ConfigSource& source, const Config& config, bool of_a_run) {
  const OrderedJson of_training = result_settings(config);
  for (const Override& change : source.overrides) {
    if (change.key.starts_with("adapter") || (change.key.starts_with("trainer") && of_training.contains(change.key))) {
      log::note("{}: no effect, since the adapter is already trained.", change.key);
    } else if (change.key.starts_with("preprocessing.split") || change.key.starts_with("preprocessing.sample")) {
      if (of_a_run) log::note("{}: no effect, since the splits are those of training.", change.key);
    }
  }
}

}  // namespace

TrainedRun::TrainedRun(const fs::path& path, ConfigSource changes, RowUse use) : path_(path) {
  const bool given = !changes.file.empty() || changes.text;
  if (!path_.run) {
    changes = config_without_run(path_, changes, use);
  } else if (given) {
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
  note_idle_overrides(changes, config_, path_.run.has_value());
  if (path_.run) keep_split_of_training(changes);
  if (!has_adapter() && config_.trainer.objective().reward_model())
    throw ConfigError("trainer.type: {} is a base model, which has no reward head. Name a reward run.", name());
  const auto names_template = [](const Override& change) {
    return (change.key + change.value).find("template_file") != std::string::npos ||
           (change.key + change.value).find("template_text") != std::string::npos;
  };
  // The config that made an adapter fills in the user's turn, which the adapter's template must not do again.
  const fs::path shipped = path_.adapter.value_or("") / kChatTemplateFile;
  const bool twice = given && has_adapter() && config_.prompt.chat && config_.prompt.chat->user &&
                     fs::exists(shipped) && writes_turns(read_chat_template(shipped));
  if (!twice && std::ranges::none_of(changes.overrides, names_template)) use_kept_template(config_);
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

void TrainedRun::use_kept_template(Config& config) const {
  if (!config.prompt.chat || !path_.adapter || (as_trained_ && !as_trained_->prompt.chat)) return;
  if (const auto kept = RunDirectory::kept_template(path_.run.value_or(*path_.adapter), *path_.adapter))
    config.prompt.chat->template_file = *kept;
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

std::set<int32_t> read_taught_tokens(const fs::path& model) {
  const fs::path file = model / RunDirectory::kTaughtTokens;
  if (!fs::exists(file)) return {};
  return Fields(read_json(file), file.string()).get<std::set<int32_t>>("special_token_ids");
}

std::set<int32_t> TrainedRun::taught_tokens() const {
  return path_.run ? read_taught_tokens(*path_.run) : std::set<int32_t>();
}

bool TrainedRun::had_reward_command() const { return description_.value("reward_command", false); }

Classes TrainedRun::classes() const {
  if (!config_.classifies()) return {};
  if (!path_.run) return find_classes(load_rows(config_.without_held_out_sets(), text(), {}).examples, config_);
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
  const ScalarUse scalar = config_.trainer.objective().reward_model() ? ScalarUse::Reward : ScalarUse::None;
  if (variant == Variant::Base || !path_.adapter) return no_adapter(model);
  if (path_.checkpoint && !checkpoint_adapter_) {
    static int count = 0;
    checkpoint_adapter_ =
        std::make_shared<Staged>(fs::temp_directory_path() / fmt::format("finetune-adapter-{}", count++));
    save_checkpoint_adapter(path_, config_, model, checkpoint_adapter_->path());
  }
  return read_adapter(checkpoint_adapter_ ? checkpoint_adapter_->path() : *path_.adapter, model, scalar);
}

}  // namespace finetune
