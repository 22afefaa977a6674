#pragma once

#include <map>

#include "base/json.h"
#include "config/load.h"

namespace finetune {

// A config that is being written for the user, with its comments.
struct Draft {
  // `key` is dotted. The sections on the way are made.
  void set(const std::string& key, OrderedJson value);
  // Puts in the keys that the flags stand for, with their paths made absolute.
  void apply(const ConfigSource& flags);
  CheckedConfig check() const;
  std::string to_yaml() const;

  OrderedJson keys = OrderedJson::object();
  std::vector<std::string> header;
  std::map<std::string, std::vector<std::string>> comments;  // by the top-level key that they stand above
  OrderedJson not_carried = OrderedJson::object();           // of a translation: from each such key to the reason
};

// So that the config works wherever it is saved. A hub's address, or standard input, stays as it is.
std::string absolute_data_path(const std::string& path);

}  // namespace finetune
