#include "run/trained_run.h"

#include "arch/model_text.h"
#include "base/log.h"
#include "base/strings.h"
#include "config/dump.h"
#include "config/yaml.h"
#include "data/encode/encoder.h"
#include "engine/setup.h"
#include "gguf/base.h"
#include "report/report.h"
#include "run/prompt_format.h"
#include "run/run_directory.h"
#include "starter/layout.h"
#include "text/tokenizer_files.h"

namespace finetune {
namespace {

constexpr const char* kPeftConfig = "adapter_config.json";

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

// A run's other folders, such as its changed base, are models in their own right.
std::optional<fs::path> find_model_folder(const fs::path& path) {
  if (!is_there(path)) return std::nullopt;
  const fs::path whole = fs::canonical(path);
  std::vector<fs::path> folders = {whole / "model", whole};
  if (fs::is_regular_file(whole)) folders = {whole.parent_path().parent_path()};
  if (fs::is_directory(whole) && whole.filename() != RunDirectory::kChangedBase &&
      whole.filename() != RunDirectory::kReference)
    folders.push_back(whole.parent_path());
  for (const fs::path& folder : folders)
    if (is_there(folder / RunDirectory::kHyperparameters)) return fs::canonical(folder);
  return std::nullopt;
}

// A mistyped run, such as results/experiment_rn, also has the form of a hub id.
bool may_be_hub_id(const std::string& text) {
  const std::string id = split(split_hub_name(text).id, ':').front();
  const std::string owner = id.substr(0, id.find('/'));
  return hub::is_repo_id(id) && owner != id && owner != "results" && owner != "runs" && !is_there(owner);
}

std::string base_named_by(const fs::path& adapter) {
  const Fields config(read_json(adapter / kPeftConfig), (adapter / kPeftConfig).string());
  const auto base = config.get<std::string>("base_model_name_or_path", "");
  return config.has("revision") && !is_there(base) ? base + "@" + config.get<std::string>("revision") : base;
}

// The rows' layout, as `init` would guess it.
OrderedJson guess_keys(const Config& config, const ModelPath& model, bool chats, RowUse use) try {
  Config named = config;
  if (named.dataset.empty() && named.training_set.empty())
    named.dataset = config.test_set.empty() ? config.validation_set : config.test_set;
  RowLayout layout = recognise_layout(DataSurvey(named), {.chats = chats, .needs_answers = use == RowUse::Scoring});
  if (layout.keys.contains("trainer")) {
    // DPO and KTO need a reference model, which only a run stores.
    const bool pairs = layout.keys["trainer"]["type"] == "dpo" && use == RowUse::Scoring;
    layout.keys["trainer"]["type"] = pairs ? "simpo" : "finetune";
  }
  log::note("{} has no config, so the rows' layout is guessed: {} --config FILE gives another.", model.name,
            join(layout.guesses, " "));
  return layout.keys;
} catch (const UnclearColumns& doubt) {
  throw ConfigError(
      "{} has no config to name the data's columns, and {}. Pass --config FILE, which `finetune init` can write.",
      model.name, doubt.what());
}

// For a model that is not a run, and so has no stored config. Unless `source` has a config, derives a config from the
// model and from any data that the flags name.
ConfigSource config_without_run(const ModelPath& model, ConfigSource source, RowUse use) {
  if (!source.has_config() || !model.adapter) source.base_model = model.base;
  if (source.has_config()) return source;
  if (model.base.empty() && !source.sets({"base_model"})) {
    throw InputError("{}: the adapter names no base model. Add --set base_model=NAME.",
                     (model.adapter.value() / kPeftConfig).string());
  }
  // A minimal config resolves the paths of the model and the data, which decide the rest.
  OrderedJson keys = {{"adapter", {{"type", "lora"}}}};
  const OrderedJson documents = {{"text", {{"column", "text"}}}};
  ConfigSource bare = source;
  std::erase_if(bare.overrides,
                [](const Override& change) { return !change.key.ends_with("set") && change.key != "base_model"; });
  bare.text = emit_yaml({{"adapter", keys["adapter"]}, {"prompt", documents}});
  const Config config = check_config(bare).config;
  const fs::path base = fetch_base(config.base_model, ModelFiles::Description).folder;
  const bool chats = has_chat_template({base}) || (model.adapter && is_there(*model.adapter / kChatTemplateFile));
  const bool rewards = model.adapter && read_json(*model.adapter / kPeftConfig).value("task_type", Json()) == "SEQ_CLS";

  if (source.sets({"prompt", "input_features", "output_features"})) {
    // The flags give the rows' layout.
  } else if (source.sets({"dataset", "datasets", "training_set", "validation_set", "test_set"})) {
    keys.update(guess_keys(config, model, chats, rewards ? RowUse::Scoring : use));
  } else if (chats) {
    keys["prompt"]["chat"] = {{"column", "messages"}, {"keep_reasoning", false}};  // as the model's template renders
  } else if (rewards) {
    keys["input_features"][0]["name"] = "prompt";
    keys["output_features"][0]["name"] = "chosen";
  } else {
    keys["prompt"] = documents;
  }
  if (rewards) keys["trainer"]["type"] = "reward";
  if (model.adapter) {
    const std::vector<std::string> added = tokens_added_to(base, *model.adapter);
    if (!added.empty()) keys["model_parameters"]["new_tokens"] = added;
  }
  source.text = emit_yaml(keys);
  return source;
}

// Saves a checkpoint's adapter as the run would have, had the run ended at that checkpoint.
void save_checkpoint_adapter(const ModelPath& model, const Config& config, const Architecture& architecture,
                             const fs::path& folder) {
  const auto [state, file] = open_checkpoint(model.checkpoint.value());
  const ScalarUse scalar = config.trainer.objective().scalar;
  PeftAdapter adapter = config.adapter.pretrained_adapter_weights
                            ? read_adapter(model.adapter.value(), architecture, scalar)
                            : new_adapter(config.adapter, architecture, scalar);
  adapter.train_tokens(state.untrained_tokens, architecture);
  if (adapter.removes() && !is_there(model.run.value() / RunDirectory::kChangedBase))
    adapter.absorb(adapter.layout.read(file, Checkpoint::kRemoved));
  adapter.save(folder, adapter.layout.read(file, Checkpoint::kAdapter));
}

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

Json read_description(const fs::path& file) {
  const Fields fields(read_json(file), file.string());
  if (fields.count("format_version") > RunDirectory::kVersion) {
    throw InputError("{}: its format is newer than version {}. Use a newer finetune.", file.string(),
                     RunDirectory::kVersion);
  }
  return fields.json();
}

}  // namespace

ModelPath::ModelPath(const std::string& given) : run(find_model_folder(given)) {
  if (has_gguf_signature(given)) {  // a link keeps its name, by which a split model's other parts are found
    run.reset();
    base = fs::absolute(given);
    name = fs::path(given).filename();
    return;
  }
  const fs::path path = is_there(given) ? fs::canonical(given) : fs::path(given);
  name = path.filename();
  if (run) {
    const bool merged = is_there(*run / RunDirectory::kAdapterIfMerged);
    adapter = *run / (merged ? RunDirectory::kAdapterIfMerged : RunDirectory::kWeights);
    if (fs::is_regular_file(path) && path.parent_path().filename() == "training_checkpoints") checkpoint = path;
    const bool whole = is_there(run->parent_path() / "description.json");
    name = checkpoint ? path.stem() : (whole ? run->parent_path() : *run).filename();
    if (checkpoint || fs::is_directory(path)) return;
  } else if (is_there(path / kPeftConfig)) {
    adapter = path;
    base = base_named_by(path);
    return;
  } else if (is_there(path / "config.json") || (!is_there(given) && may_be_hub_id(given))) {
    base = path;
    return;
  }
  throw InputError(
      "{}: this is not a run: there is no model/{}. Give --model_path the directory that training printed, one of its "
      "checkpoints, a PEFT adapter's folder, or a base model.",
      given, RunDirectory::kHyperparameters);
}

TrainedRun::TrainedRun(const fs::path& path, ConfigSource flags, RowUse use) : path_(best_run_in(path)) {
  const bool given = flags.has_config();
  if (path_.run && given)
    throw ConfigError("--config: this command takes the run's own config. Change its keys with --set.");
  if (const auto run = directory()) description_ = read_description(*run / "description.json");
  if (path_.run) flags.file = *path_.run / RunDirectory::kHyperparameters;
  if (!path_.run) flags = config_without_run(path_, flags, use);
  if (path_.adapter && !fs::exists(*path_.adapter)) {
    throw InputError("{}: the run has saved no adapter yet. Wait for its first evaluation, or resume it.",
                     path.string());
  }
  flags.trained = true;
  const CheckedConfig checked = check_config(flags);
  config_ = checked.config;
  overridden_ = checked.overridden;
  for (const std::string& warning : checked.warnings) log::write(log::Level::Warning, warning);
  for (const std::string& note : flags.notes) log::write(log::Level::Note, note);
  note_idle_overrides(flags, config_, path_.run.has_value());
  if (!has_adapter() && config_.trainer.objective().reward_model())
    throw ConfigError("trainer.type: {} is a base model, which has no reward head. Name a reward run.", name());

  // These settings were chosen for training, perhaps on another machine.
  if (!overrides("trainer.use_gpu")) config_.trainer.use_gpu.reset();
  if (!overrides("trainer.pass_tokens")) config_.trainer.pass_tokens.reset();
  if (!overrides("trainer.offload_base")) config_.trainer.offload_base.reset();
  if (!overrides("trainer.deterministic")) config_.trainer.deterministic = false;
  if (path_.run) keep_split_of_training(flags);

  // A given config fills in the user's turn, which the adapter's template must not do a second time.
  const fs::path shipped = path_.adapter.value_or("") / kChatTemplateFile;
  const bool twice = given && has_adapter() && config_.prompt.chat && config_.prompt.chat->user &&
                     fs::exists(shipped) && writes_turns(read_chat_template(shipped));
  const bool was_chat = !path_.run || as_trained_.prompt.chat;
  const bool replaced = overrides("template_file") || overrides("template_text") || overrides("template_from");
  if (was_chat && !twice && !replaced) use_kept_template(config_);
  if (!path_.run) as_trained_ = config_;
}

bool TrainedRun::overrides(std::string_view key) const {
  return std::ranges::any_of(overridden_, [&](const std::string& whole) { return whole.ends_with(key); });
}

void TrainedRun::decode_greedily() { config_.generation.do_sample = as_trained_.generation.do_sample = false; }

void TrainedRun::use_encoding(const std::optional<std::string>& encoding) {
  if (encoding) config_.preprocessing.encoding = as_trained_.preprocessing.encoding = encoding;
}

void TrainedRun::use_kept_template(Config& config) const {
  if (!config.prompt.chat || !path_.adapter) return;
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
  std::ranges::copy(gguf_files_of(base(Variant::Tuned)), std::back_inserter(files));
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
      fetch_base(config_.base_model, ModelFiles::All, pinned ? std::optional(commit.get<std::string>()) : std::nullopt)
          .folder;
  const std::string hash = WeightFiles(folder).fingerprint();
  if (description_.value("model_hash", hash) != hash) {
    throw InputError(
        "{}: this is not the model that the run was trained on. Name that one with --set base_model=FOLDER.",
        gguf_files_of(folder).empty() ? folder.string() : config_.base_model);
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
  ModelText text = model_text(model, config_, description_.value("started", std::time(nullptr)));
  if (!pictures_) pictures_ = text.pictures;
  text.pictures = pictures_;
  return text;
}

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
  return layout.read_peft(SafetensorsFile(*path_.run / RunDirectory::kReference / "adapter_model.safetensors"));
}

std::optional<fs::path> TrainedRun::parent() const {
  const std::optional<std::string>& name = config_.adapter.pretrained_adapter_weights;
  if (!name || !path_.run) return std::nullopt;
  fs::path copy = *path_.run / RunDirectory::kReference;
  if (is_there(copy) && !config_.trainer.preference.base_is_reference) return copy;
  try {
    return fetch_adapter(*name).folder;
  } catch (const Error& error) {
    log::note("the run's parent is not shown: {}", error.what());
    return std::nullopt;
  }
}

PeftAdapter TrainedRun::adapter(Variant variant, const Architecture& model) const {
  const ScalarUse scalar = config_.trainer.objective().reward_model() ? ScalarUse::Reward : ScalarUse::None;
  if (variant == Variant::Base || !path_.adapter) return no_adapter(model);
  if (variant == Variant::Parent) return read_adapter(parent().value(), model, scalar);
  if (path_.checkpoint && !checkpoint_adapter_) {
    static int count = 0;
    checkpoint_adapter_ =
        std::make_shared<Staged>(fs::temp_directory_path() / fmt::format("finetune-adapter-{}", count++));
    save_checkpoint_adapter(path_, config_, model, checkpoint_adapter_->path());
  }
  return read_adapter(checkpoint_adapter_ ? checkpoint_adapter_->path() : *path_.adapter, model, scalar);
}

}  // namespace finetune
