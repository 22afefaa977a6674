#pragma once

#include <ctime>
#include <string_view>

#include "text/jinja/value.h"

namespace finetune::jinja {

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

// Jinja's functions and those that Transformers adds. `now` is what strftime_now prints.
Dict global_functions(std::time_t now);
std::string format_time(std::time_t time, const std::string& format);  // in the local zone

}  // namespace finetune::jinja
