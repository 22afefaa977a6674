#pragma once

#include <functional>

#include "base/json.h"
#include "config/load.h"
#include "starter/columns.h"

namespace finetune {

// A config that is being written for the user, with its comments.
struct Draft {
  // `key` is dotted. The sections on the way are made.
  void set(const std::string& key, OrderedJson value);
  // Applies the flags' overrides to `keys`.
  void apply(const ConfigSource& flags);
  // Lets the config work wherever it is saved.
  void make_paths_absolute();
  bool has(const char* pointer) const { return keys.contains(OrderedJson::json_pointer(pointer)); }
  CheckedConfig check() const;
  std::string to_yaml() const;

  OrderedJson keys = OrderedJson::object();
  std::vector<std::string> header;
  std::map<std::string, std::vector<std::string>> comments;  // by the top-level key that they stand above
  OrderedJson not_carried = OrderedJson::object();           // the other tool's keys that are left out, with reasons
  std::vector<std::string> differences;                      // how else training differs from the other tool's
};

// Asks the user to name more columns, and adds them to `choice`; or throws.
using AskColumns = std::function<void(const DataSurvey& data, const UnclearColumns& doubt, ColumnChoice& choice)>;

// A config for the data and the base model that the flags name.
Draft suggest_config(const ConfigSource& flags, ColumnChoice choice, const AskColumns& ask);

}  // namespace finetune
