#pragma once

#include <ctime>

#include "text/jinja/value.h"

namespace finetune::jinja {

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

// Jinja's functions and those that Transformers adds. `now` is what strftime_now prints.
Dict global_functions(std::time_t now);
std::string format_time(std::time_t time, const std::string& format);  // in the local zone

// The methods of Python's strings and dicts.
Value call_method(std::string_view name, const Value& object, const Arguments& arguments);

bool is_space(char32_t code);  // str.isspace()
// As std::string_view::find, but in linear time.
size_t find(std::string_view text, std::string_view part);

// Arithmetic, comparisons, "~", "in" and "not in".
Value apply_operator(std::string_view symbol, const Value& left, const Value& right);

// A missing member is undefined. Indexing an undefined value is an error.
Value attribute(const Value& object, std::string_view name);
Value subscript(const Value& object, const Value& index);
Value slice(const Value& object, const Value& start, const Value& stop, const Value& step);

}  // namespace finetune::jinja
