#pragma once

#include <map>

#include "base/json.h"
#include "config/load.h"

namespace finetune {

// A config that is being written for the user, with its comments.
struct Draft {
  // `key` is dotted. The sections on the way are made.
  void set(const std::string& key, OrderedJson value);
  // Puts in the keys that the flags stand for.
  void apply(const ConfigSource& flags);
  // So that the config works wherever it is saved.
  void make_paths_absolute();
  CheckedConfig check() const;
  std::string to_yaml() const;

  OrderedJson keys = OrderedJson::object();
  std::vector<std::string> header;
  std::map<std::string, std::vector<std::string>> comments;  // by the top-level key that they stand above
  OrderedJson not_carried = OrderedJson::object();           // of a translation: from each such key to the reason
  std::vector<std::string> differences;  // of a translation: how training differs, apart from those keys
};

}  // namespace finetune
