#pragma once

#include <functional>
#include <string>
#include <vector>

#include "options.h"

namespace finetune {

struct Flag {
  using Apply = std::function<void(Options&, const std::string& value)>;  // a bad value is a ConfigError

  std::vector<std::string> names;  // the first is the one shown
  std::string value_name;          // empty for a switch
  std::string help;                // empty hides it
  Apply apply;
};

struct FlagGroup {
  std::string title;
  std::vector<Command> commands;  // the others take these flags with a note, so that one command line serves them all
  std::vector<Flag> flags;
};

// Every flag, in the order in which they are applied.
std::vector<FlagGroup> flag_groups();

}  // namespace finetune
