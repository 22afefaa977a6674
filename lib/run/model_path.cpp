#include "run/model_path.h"

#include "base/log.h"
#include "base/strings.h"
#include "config/kinds.h"
#include "config/yaml.h"
#include "data/encode/encoder.h"
#include "engine/setup.h"
#include "hub/hub.h"
#include "hub/names.h"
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
  for (const fs::path& folder : folders) {
    if (is_there(folder / RunDirectory::kHyperparameters)) return fs::canonical(folder);
  }
  return std::nullopt;
}

// A mistyped run, such as results/experiment_rn, has the form of one too.
bool may_be_hub_id(const std::string& text) {
  const std::string id = split_hub_name(text).id;
  const std::string owner = id.substr(0, id.find('/'));
  return hub::is_repo_id(id) && owner != id && owner != "results" && owner != "runs" && !is_there(owner);
}

std::string base_named_by(const fs::path& adapter) {
  const Fields config(read_json(adapter / kPeftConfig), (adapter / kPeftConfig).string());
  const auto base = config.get<std::string>("base_model_name_or_path", "");
  return config.has("revision") && !is_there(base) ? base + "@" + config.get<std::string>("revision") : base;
}

bool sets_any(const ConfigSource& source, std::initializer_list<std::string_view> sections) {
  return std::ranges::any_of(source.overrides, [&](const Override& change) {
    return change.value != "null" &&
           std::ranges::any_of(sections, [&](std::string_view section) { return change.key.starts_with(section); });
  });
}

// The rows' layout, as `init` would guess it.
OrderedJson guess_keys(const Config& config, const ModelPath& model, bool chats, RowUse use) try {
  Config named = config;
  if (named.dataset.empty() && named.training_set.empty())
    named.dataset = config.test_set.empty() ? config.validation_set : config.test_set;
  RowLayout layout = recognise_layout(DataSurvey(named), {.chats = chats, .needs_answers = use == RowUse::Scoring});
  if (layout.keys.contains("trainer")) {
    // DPO and KTO are scored against the adapter that a run began with.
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

}  // namespace

ModelPath::ModelPath(const std::string& given) : run(find_model_folder(given)) {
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
      "{}: this is not a run: it has no model/{}. Give --model_path the directory that training printed, one of its "
      "checkpoints, a PEFT adapter's folder, or a base model.",
      given, RunDirectory::kHyperparameters);
}

ConfigSource config_without_run(const ModelPath& model, ConfigSource source, RowUse use) {
  const bool given = !source.file.empty() || source.text;
  if (!model.base.empty() && !(given && model.adapter))
    source.overrides.insert(source.overrides.begin(), {"base_model", model.base, "--model_path", true});
  if (given) return source;
  if (!sets_any(source, {"base_model"})) {
    throw InputError("{}: it names no base model. Add --set base_model=NAME.",
                     (model.adapter.value() / kPeftConfig).string());
  }
  OrderedJson keys = {{"adapter", {{"type", "lora"}}}};
  ConfigSource bare = source;
  std::erase_if(bare.overrides,
                [](const Override& change) { return !change.key.ends_with("set") && change.key != "base_model"; });
  bare.text = "{adapter: {type: lora}, prompt: {text: {column: text}}}";
  const Config config = check_config(bare).config;
  const fs::path base = fetch_model(config.base_model, ModelFiles::Description).folder;
  const bool chats = has_chat_template({base}) || (model.adapter && is_there(*model.adapter / kChatTemplateFile));
  const bool rewards = model.adapter && read_json(*model.adapter / kPeftConfig).value("task_type", Json()) == "SEQ_CLS";

  if (sets_any(source, {"prompt", "input_features", "output_features"})) {
    // The flags say what the rows are.
  } else if (sets_any(source, {"dataset", "training_set", "validation_set", "test_set"})) {
    keys.update(guess_keys(config, model, chats, rewards ? RowUse::Scoring : use));
  } else if (chats) {
    keys["prompt"]["chat"] = {{"column", "messages"}, {"keep_reasoning", false}};  // prompts as its template makes them
  } else if (rewards) {
    keys.update(
        OrderedJson::parse(R"({"input_features": [{"name": "prompt"}], "output_features": [{"name": "chosen"}]})"));
  } else {
    keys["prompt"]["text"]["column"] = "text";
  }
  if (rewards) keys["trainer"]["type"] = "reward";
  if (model.adapter) {
    const std::vector<std::string> added = tokens_added_to(base, *model.adapter);
    if (!added.empty()) keys["model_parameters"]["new_tokens"] = added;
  }
  source.text = emit_yaml(keys);
  return source;
}

void save_checkpoint_adapter(const ModelPath& model, const Config& config, const Architecture& architecture,
                             const fs::path& folder) {
  const auto [state, file] = open_checkpoint(model.checkpoint.value());
  const ScalarUse scalar = scalar_use(config.trainer);
  PeftAdapter adapter = config.adapter.pretrained_adapter_weights
                            ? read_adapter(model.adapter.value(), architecture, scalar)
                            : new_adapter(config.adapter, architecture, scalar);
  adapter.train_tokens(state.untrained_tokens, architecture);
  if (adapter.removes() && !is_there(model.run.value() / RunDirectory::kChangedBase))
    adapter.absorb(adapter.layout.read(file, Checkpoint::kRemoved));
  adapter.save(folder, adapter.layout.read(file, Checkpoint::kAdapter));
}

}  // namespace finetune
