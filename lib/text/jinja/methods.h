#pragma once

#include <string_view>

#include "text/jinja/value.h"

// The methods of Python's strings and dicts.
namespace finetune::jinja {

Value call_method(std::string_view name, const Value& object, const Arguments& arguments);
bool is_dict_method(std::string_view name);

bool is_space(char32_t code);  // str.isspace()
// As std::string_view::find, but in linear time.
size_t find(std::string_view text, std::string_view part);

}  // namespace finetune::jinja
