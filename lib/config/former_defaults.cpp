#include "config/former_defaults.h"

#include "config/settings.h"
#include "config/yaml.h"

namespace finetune {

Json former_defaults(const Json& settings) {
  Json values = {{"preprocessing.split.whole_documents", true},
                 {"preprocessing.ignore_unread_columns", true},
                 {"preprocessing.similar_labels", "distinct"},
                 {"preprocessing.allow_turns_as_text", true},
                 {"trainer.margin_column", nullptr}};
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
