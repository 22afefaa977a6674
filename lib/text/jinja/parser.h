#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace finetune::jinja {

// `line` follows the work, for an error's message.
Block parse(std::string_view source, int& line);

}  // namespace finetune::jinja
