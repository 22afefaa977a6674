#pragma once

#include "text/jinja/syntax.h"
#include "text/jinja/template.h"

namespace finetune::jinja {

// `line` follows the work, for an error's message.
Rendering evaluate(const Block& body, const Dict& variables, int& line);

}  // namespace finetune::jinja
