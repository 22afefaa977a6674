#pragma once

#include <catch2/catch.hpp>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/strings.h"
#include "config/dump.h"
#include "config/load.h"

namespace finetune::testing {

using Catch::Contains;

// The least that a config needs, in four lines.
inline const std::string kSample =
    "base_model: owner/model\n"
    "input_features: [{name: question, type: text}]\n"
    "output_features: [{name: answer, type: text}]\n"
    "adapter: {type: lora}\n";

// `sets` are KEY=VALUE.
inline ConfigSource source_of(const std::string& text, const std::vector<std::string>& sets = {}) {
  ConfigSource source{.text = text};
  for (const std::string& set : sets) {
    source.overrides.push_back({set.substr(0, set.find('=')), set.substr(set.find('=') + 1), "--set"});
  }
  return source;
}

inline Config load(const std::string& extra, const std::vector<std::string>& sets = {}) {
  return check_config(source_of(kSample + extra, sets)).config;
}

inline std::string notes_on(const std::string& extra, const std::vector<std::string>& sets = {}) {
  return join(check_config(source_of(kSample + extra, sets)).notes, "\n");
}

inline std::string error_from(const ConfigSource& source) {
  try {
    check_config(source);
  } catch (const ConfigError& error) {
    return error.what();
  }
  return "accepted";
}

inline std::string error_on(const std::string& extra, const std::vector<std::string>& sets = {}) {
  return error_from(source_of(kSample + extra, sets));
}

}  // namespace finetune::testing
