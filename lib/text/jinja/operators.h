#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace finetune::jinja {

// Arithmetic, comparisons, "~", "in" and "not in".
Value apply_operator(std::string_view symbol, const Value& left, const Value& right);

// What is missing is undefined; looking inside the undefined fails.
Value attribute(const Value& object, std::string_view name);
Value subscript(const Value& object, const Value& index);
Value slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace finetune::jinja
