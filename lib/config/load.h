#pragma once

#include <variant>

#include "config/config.h"
#include "config/node.h"

namespace finetune {

// A key that the user set: with a flag, or as a sweep's parameter. The program itself changes a config through its
// fields, never through overrides. A path in the value is relative to the working directory.
struct Override {
  std::string key;                        // dotted, such as trainer.epochs
  std::variant<std::string, Node> value;  // the YAML that the user gave to --set, or a ready value
  std::string flag;                       // what messages name as the source

  // A null value removes the key.
  bool removes() const {
    return std::holds_alternative<Node>(value) ? std::get<Node>(value).is_null() : std::get<0>(value) == "null";
  }
};

struct ConfigSource {
  std::string file;
  std::optional<std::string> text;  // in place of a file
  std::vector<Override> overrides;  // applied in order
  bool allow_unknown_keys = false;
  std::vector<std::string> notes;  // on the flags, to be shown with the config's own
  RewardCommandConfig reward_command;
  bool trained = false;  // the config is a finished run's, so the rules that apply only to training are skipped
  std::string name = "--config_str";  // what messages call `text`
  std::string base_model;             // from --model_path: replaces the file's value, and yields to an override
  std::optional<Inheritance> inheritance;
  bool sweeps = false;  // a sweep has read the `hyperopt` section

  bool has_config() const { return !file.empty() || text; }
  // Whether an override gives a value to one of these keys, or to a key within one of these sections.
  bool sets(std::initializer_list<std::string_view> keys) const;
};

struct CheckedConfig {
  Config config;
  std::vector<std::string> warnings;
  std::vector<std::string> notes;
  std::set<std::string> overridden;  // the keys that overrides set or removed, alone or within a section
};

// The config's YAML with the overrides applied, not yet checked.
Node read_config_tree(const ConfigSource& source, Findings& findings);

// Reads and checks a config without the network, the data or the weights. A ConfigError lists every problem.
CheckedConfig check_config(const ConfigSource& source);

// Like check_config, but logs the warnings and notes.
Config load_config(const ConfigSource& source);

}  // namespace finetune
