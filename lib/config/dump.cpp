#include "config/dump.h"

#include "config/settings.h"
#include "config/yaml.h"

namespace finetune {

OrderedJson config_to_json(const Config& config) {
  Config bound = config;
  OrderedJson whole = OrderedJson::object();
  for (const Setting& setting : settings_of(bound)) {
    if (!setting.applies()) continue;
    whole[pointer_to(setting.key)] = setting.write();
  }
  // Left out, the section would be inherited from the parent run.
  if (config.adapter.pretrained_adapter_weights && !config.quantization) whole["quantization"] = nullptr;
  return whole;
}

std::string config_to_yaml(const Config& config) { return emit_yaml(config_to_json(config)); }

OrderedJson result_settings(const Config& config) {
  Config bound = config;
  OrderedJson flat = OrderedJson::object();
  for (const Setting& setting : settings_of(bound))
    if (setting.affects_result && setting.applies()) flat[setting.key] = setting.write();
  if (config.trainer.samples_answers())
    flat["--reward_command"] = config.trainer.reinforcement.command.command.has_value();
  return flat;
}

// A setting that `before` lacks is newer than that run, and its default keeps the earlier behaviour.
std::vector<std::string> changed_settings(const Json& before, const Config& config) {
  const Json now = result_settings(config);
  Config defaults{};
  add_sections(defaults, [&](const std::string& section) {
    for (const auto& entry : before.items())
      if (entry.key().starts_with(section + ".")) return true;
    return false;
  });
  Findings ignored("the defaults");
  Json then = Json::object();
  for (const Setting& setting : settings_of(defaults)) {
    if (!setting.default_value.empty()) setting.read(parse_yaml(setting.default_value, {}, ignored));
    if (setting.affects_result) then[setting.key] = before.value(setting.key, Json(setting.write()));
  }
  for (const auto& entry : now.items()) {  // the settings that are fixed only under this objective
    if (before.contains(entry.key())) then[entry.key()] = before[entry.key()];
  }

  Json either = then;
  either.update(now);
  std::vector<std::string> changes;
  for (const auto& entry : either.items()) {
    const Json old_value = then.value(entry.key(), Json());
    const Json new_value = now.value(entry.key(), Json());
    if (old_value == new_value || (!before.contains(entry.key()) && !now.contains(entry.key()))) continue;
    changes.push_back(fmt::format("{}: was {}, is now {}", entry.key(), dump_json(old_value), dump_json(new_value)));
  }
  return changes;
}

Json former_defaults(const Json& settings) {
  Json values = {{"preprocessing.split.whole_documents", true},
                 {"preprocessing.ignore_unread_columns", true},
                 {"preprocessing.similar_labels", "distinct"},
                 {"preprocessing.allow_turns_as_text", true},
                 {"trainer.margin_column", nullptr},
                 {"prompt.image_columns", Json::array()}};
  for (const auto& [key, value] : settings.items()) {
    if ((key == "preprocessing.split.type" && value == "random") ||
        (key.ends_with("input_features.0.preprocessing.missing_value_strategy") && value == "fill_with_const") ||
        (key.ends_with("chat.keep_reasoning") && value == false)) {
      values[key] = value;
    }
  }
  return values;
}

void replace_defaults(Config& config, const Json& values) {
  Findings ignored("the former defaults");
  for (const Setting& setting : settings_of(config)) {
    if (!values.contains(setting.key)) continue;
    const OrderedJson now = setting.write();
    if ((now.is_string() ? now.get<std::string>() : now.dump()) != setting.default_value) continue;
    setting.read(parse_yaml(values[setting.key].dump(), {}, ignored));
  }
}

}  // namespace finetune
