#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/config.h"
#include "config/node.h"

namespace finetune {

// A key that a flag sets. A path in it is relative to the working directory.
struct Override {
  std::string key;       // dotted, such as trainer.epochs
  std::string value;     // YAML, where null removes the key
  std::string flag;      // what messages name as its source
  bool literal = false;  // the value is text as it stands, not YAML
};

struct ConfigSource {
  std::string file;
  std::optional<std::string> text;  // in place of a file
  std::vector<Override> overrides;  // applied in order
  bool allow_unknown_keys = false;
  std::vector<std::string> notes;  // on the flags, to be shown with the config's own
  RewardCommandConfig reward_command;
  bool trained = false;               // it is a finished run's, so that only what is used after training need hold
  std::string name = "--config_str";  // what messages call `text`
};

struct CheckedConfig {
  Config config;
  std::vector<std::string> warnings;
  std::vector<std::string> notes;
};

// The config's YAML with the overrides applied, not yet checked.
Node read_config_tree(const ConfigSource& source, Findings& findings);

// Reads and checks a config without the network, the data or the weights. A ConfigError lists every problem.
CheckedConfig check_config(const ConfigSource& source);

// The same, with the warnings and notes logged.
Config load_config(const ConfigSource& source);

}  // namespace finetune
