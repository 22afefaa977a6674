#pragma once

#include "run/parent.h"

namespace finetune {

// Adds what a config for training takes from elsewhere: the settings of the run that it goes on from, and the tokens
// that prompt.chat.template_from needs. `resumed` is the directory of a run or a sweep that may have begun already.
ConfigSource completed(ConfigSource source, Network network, const std::optional<std::string>& resumed = {});

}  // namespace finetune
