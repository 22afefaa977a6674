#pragma once

#include "config/kinds.h"

namespace finetune {

// One key, bound to its field in one Config.
struct Setting {
  std::string key;
  std::string default_value;  // YAML; empty if the key is required
  std::string values;         // the values that the key takes, in words
  std::string help;
  bool affects_result;                    // a resumed run must keep the value
  std::function<bool(const Node&)> read;  // false if the value is not among `values`
  std::function<OrderedJson()> write;
  std::function<bool()> applies;  // false if trainer.type has no use for the setting, which is then not written
};

// Every setting of the sections that the config has, in reading order. Paths that are read are relative to `folder`.
std::vector<Setting> settings_of(Config& config, const fs::path& folder = {});

// Gives the config each optional section for whose key `wanted` is true.
void add_sections(Config& config, const std::function<bool(const std::string&)>& wanted);
// A config with every section, and one entry in each list.
Config config_with_all_sections();

// Declares the settings under one key. To add a setting, give it a field in config.h and one declaration in
// settings.cpp or trainer_settings.cpp: key, field, default, kind, help.
struct Section {
  std::vector<Setting>& settings;
  std::string key;
  bool affects_result = true;
  std::function<bool()> applies = [] { return true; };

  Section operator/(std::string_view name) const { return {settings, join_key(key, name), affects_result, applies}; }
  // For settings that a resumed run may change. Paths are among them: a run knows its model and data by their hashes.
  Section changeable() const { return {settings, key, false, applies}; }
  // For settings that only some objectives read.
  Section when(std::function<bool()> condition) const { return {settings, key, affects_result, std::move(condition)}; }

  template <typename T>
  void operator()(const char* name, T& field, const char* default_value, const Kind<T>& kind, const char* help) const {
    const auto read = [&field, kind](const Node& node) {
      const std::optional<T> value = kind.read(node);
      if (value) field = *value;
      return value.has_value();
    };
    settings.push_back({join_key(key, name), default_value, kind.description, help, affects_result, read,
                        [&field, kind] { return kind.write(field); }, applies});
  }
};

void declare_trainer(const Section& add, TrainerConfig& trainer, const fs::path& folder);
Kind<Precision> precisions(bool with_fp8);

}  // namespace finetune
