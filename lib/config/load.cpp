#include "config/load.h"

#include "base/log.h"
#include "config/legacy.h"
#include "config/rules.h"
#include "config/settings.h"
#include "config/yaml.h"

namespace finetune {
namespace {

// input_features[0].name is another way to write input_features.0.name.
std::string dotted(std::string key) {
  std::erase(key, ']');
  std::ranges::replace(key, '[', '.');
  return key;
}

void set_origin(Node& node, const Origin& origin) {
  node.origin = origin;
  for (Node& child : node.children) set_origin(child, {0, origin.flag, join_key(origin.key, child.name)});
}

std::vector<Node> parse_overrides(const std::vector<Override>& overrides, Findings& findings) {
  std::vector<Node> values;
  for (const Override& change : overrides) {
    const Origin origin{0, change.flag, dotted(change.key)};
    const std::vector<std::string> names = split(origin.key, '.');
    if (names.size() > kMaxYamlDepth || std::ranges::count(names, "") > 0) {
      findings.error(origin, "is not a key. Write it like trainer.epochs.");
    } else if (const Node* ready = std::get_if<Node>(&change.value)) {
      set_origin(values.emplace_back(*ready), origin);
    } else if (const auto& yaml = std::get<std::string>(change.value); trim(yaml).starts_with('#')) {
      findings.error(origin, "starts with #, so YAML reads it as a comment. Put it in double quotes.");
    } else {
      values.emplace_back(parse_yaml(yaml, origin, findings)).origin = origin;
    }
  }
  return values;
}

void apply_override(Node& root, const Node& value, Findings& findings) {
  const std::string& key = value.origin.key;
  if (!value.is_null()) {
    if (!root.put(key, value)) findings.error(value.origin, "cannot be set: what is above it is not a section.");
    return;
  }
  root.remove(key);
  if (key == "trainer.gradient_clipping" || key == "trainer.gradient_clipping.clipglobalnorm") {
    findings.note(value.origin,
                  "removed, so the default clips at 0.5. For no clipping, pass "
                  "--set 'trainer.gradient_clipping={clipglobalnorm: null}'.");
  }
}

// A flag may name a key in its old or its new form, whichever the file uses.
void apply_overrides(Node& root, const ConfigSource& source, Findings& findings) {
  const std::vector<Node> values = parse_overrides(source.overrides, findings);
  for (const Node& value : values) {
    const Node* section = root.find(parent_key(value.origin.key));
    if (value.is_null() && section != nullptr && section->is_map()) root.remove(value.origin.key);
  }
  upgrade_forms(root, findings);
  if (!source.base_model.empty())
    root.put("base_model", Node::scalar(source.base_model, {0, "--model_path", "base_model"}));
  for (const Node& value : values) {
    apply_override(root, value, findings);
    upgrade_forms(root, findings);
  }
}

void read_setting(const Setting& setting, const Node& root, Findings& findings) {
  // The default is read first, so that the rules see a sane value even after an error.
  if (!setting.default_value.empty())
    ensure(setting.read(parse_yaml(setting.default_value, {}, findings)), "a default is a valid value");
  const Node* node = root.find(setting.key);
  if (node == nullptr && setting.default_value.empty())
    findings.error(origin_of(root, setting.key), fmt::format("is required. Give {}.", setting.values));
  if (node == nullptr) return;
  if (!setting.applies()) return findings.note(node->origin, "no effect under this trainer.type.");
  try {
    if (!setting.read(*node))
      findings.error(node->origin, fmt::format("must be {}, not {}.", setting.values, node->brief()));
  } catch (const ConfigError& error) {
    findings.error(node->origin, error.what());
  }
}

// GRPO and PPO sample from the unmodified policy, and their rows need no answers.
void add_sampling_defaults(Node& root, Findings& findings) {
  const Node* type = root.find("trainer.type");
  const auto samples = [&](const ObjectiveTraits& traits) {
    return traits.samples() && kinds::is_word(*type, traits.name);
  };
  if (type == nullptr || std::ranges::none_of(kObjectives, samples)) return;
  const auto add = [&](const char* key, const char* value) {
    if (!root.has(key)) root.put(key, parse_yaml(value, {.key = key}, findings));
  };
  add("generation.temperature", "1");
  add("generation.top_k", "0");
  add("generation.max_new_tokens", "256");
  if (root.has("input_features")) add("output_features", "[{name: answer}]");
}

// An adapter on parameters can have no dropout.
void add_parameter_defaults(Node& root, Findings& findings) {
  const Node* parameters = root.find("adapter.target_parameters");
  constexpr const char* kDropout = "adapter.dropout";
  if (parameters != nullptr && !parameters->is_null() && !root.has(kDropout))
    root.put(kDropout, parse_yaml("0", {.key = kDropout}, findings));
}

// Fills in the settings that follow from other settings.
void settle(Config& config) {
  // `predict`, validation_set and test_set use the top-level layout, which defaults to the first dataset's.
  if (!config.datasets.empty() && !config.input_feature && config.prompt.needs_features()) {
    const Config first = config.for_dataset(0);
    config.input_feature = first.input_feature;
    config.output_feature = first.output_feature;
    config.prompt = first.prompt;
  }
  if (config.trainer.objective().supervised()) return;
  config.adapter.dropout = 0;
  config.model_parameters.neftune_noise_alpha = 0;
}

}  // namespace

bool ConfigSource::sets(std::initializer_list<std::string_view> keys) const {
  for (const Override& change : overrides) {
    const std::string key = dotted(change.key);
    for (std::string_view section = key; !change.removes() && !section.empty(); section = parent_key(section))
      if (std::ranges::count(keys, section) > 0) return true;
  }
  return false;
}

Node read_config_tree(const ConfigSource& source, Findings& findings) {
  Node root = parse_config_text(source.text ? *source.text : read_config_file(source.file), findings);
  const std::optional<OtherTool> tool = recognise_tool(root);
  apply_overrides(root, source, findings);
  if (tool && recognise_tool(root)) {
    const std::string file = source.text ? "FILE" : source.file;
    throw ConfigError(
        "{}", findings.locate({}, fmt::format("this is a config for {}. Translate it with `finetune init --from {}`.",
                                              name_of(*tool), file)));
  }
  return root;
}

CheckedConfig check_config(const ConfigSource& source) {
  Findings findings(source.text ? source.name : source.file);
  for (const std::string& note : source.notes) findings.note(note);
  Node root = read_config_tree(source, findings);
  if (source.sweeps) root.remove("hyperopt");
  // After training, --dataset names rows to use in place of the run's mixture.
  if (source.trained && source.sets({"dataset", "training_set"})) root.remove("datasets");
  apply_feature_defaults(root, findings);
  name_beta(root, findings);
  add_sampling_defaults(root, findings);
  add_parameter_defaults(root, findings);
  check_keys(root, source.allow_unknown_keys, findings);

  Config config{};
  add_sections(config, [&](const std::string& key) { return root.has(key); });
  const fs::path folder = source.text ? fs::path() : config_folder(source.file);
  std::set<std::string> overridden;
  for (const Override& change : source.overrides) overridden.insert(dotted(change.key));
  for (const Setting& setting : settings_of(config, folder)) {
    read_setting(setting, root, findings);
    if (const Node* node = root.find(setting.key); node != nullptr && node->from_flag()) overridden.insert(setting.key);
  }
  config.trainer.reinforcement.command = source.reward_command;
  config.inheritance = source.inheritance;
  settle(config);
  check_rules(config, root, source.trained, findings);
  findings.throw_if_errors();
  return {config, findings.warnings(), findings.notes(), overridden};
}

Config load_config(const ConfigSource& source) {
  const CheckedConfig checked = check_config(source);
  for (const std::string& warning : checked.warnings) log::write(log::Level::Warning, warning);
  for (const std::string& note : checked.notes) log::write(log::Level::Note, note);
  return checked.config;
}

}  // namespace finetune
