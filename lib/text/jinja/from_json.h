#pragma once

#include "base/json.h"
#include "text/jinja/value.h"

namespace finetune::jinja {

// Parses valid JSON as Python does: keys keep their order, and integers every digit.
// Invalid JSON gives a discarded value.
OrderedJson parse_exactly(std::string_view text);

Value from_json(const OrderedJson& json);

}  // namespace finetune::jinja
