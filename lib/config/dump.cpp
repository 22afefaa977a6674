#include "config/dump.h"

#include <fmt/format.h>

#include <algorithm>

#include "config/settings.h"
#include "config/yaml.h"

namespace finetune {

OrderedJson config_to_json(const Config& config) {
  Config bound = config;
  OrderedJson whole = OrderedJson::object();
  for (const Setting& setting : settings_of(bound)) {
    if (!setting.applies()) continue;
    std::string pointer = "/" + setting.key;
    std::ranges::replace(pointer, '.', '/');
    whole[OrderedJson::json_pointer(pointer)] = setting.write();
  }
  return whole;
}

std::string config_to_yaml(const Config& config) { return emit_yaml(config_to_json(config)); }

OrderedJson result_settings(const Config& config) {
  Config bound = config;
  OrderedJson flat = OrderedJson::object();
  for (const Setting& setting : settings_of(bound)) {
    if (setting.affects_result && setting.applies()) flat[setting.key] = setting.write();
  }
  if (config.trainer.samples_answers())
    flat["--reward_command"] = config.trainer.reinforcement.command.command.has_value();
  return flat;
}

// A setting that `before` lacks was added later, with a default that does what was done until then.
std::vector<std::string> changed_settings(const Json& before, const Config& config) {
  const Json now = result_settings(config);
  const auto in_before = [&](const std::string& section) {
    for (const auto& entry : before.items()) {
      if (entry.key().starts_with(section + ".")) return true;
    }
    return false;
  };
  Config defaults{};
  add_sections(defaults, in_before);
  Findings ignored("the defaults");
  Json then = Json::object();
  for (const Setting& setting : settings_of(defaults)) {
    if (!setting.default_value.empty()) setting.read(parse_yaml(setting.default_value, {}, ignored));
    if (setting.affects_result) then[setting.key] = before.value(setting.key, Json(setting.write()));
  }

  for (const auto& entry : now.items()) {  // what shapes only this type of trainer's result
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

}  // namespace finetune
