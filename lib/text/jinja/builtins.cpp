// The tests and functions. The filters are in filters.cpp.

#include "text/jinja/builtins.h"

#include <map>

#include "base/unicode.h"
#include "text/jinja/budget.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"

namespace finetune::jinja {
namespace {

bool is_iterable(const Value& v) { return v.is<std::string>() || v.is<Sequence>() || v.is<Dict>() || !v.defined(); }
bool divides(const Value& divisor, const Value& v) { return !apply_operator("%", v, divisor).truthy(); }

const std::map<std::string_view, bool (*)(const Value&)> kPlainTests = {
    {"boolean", [](const Value& v) { return v.is<bool>(); }},
    {"callable", [](const Value& v) { return v.is<Function>() || !v.defined(); }},
    {"defined", [](const Value& v) { return v.defined(); }},
    {"even", [](const Value& v) { return divides(int64_t{2}, v); }},
    {"false", [](const Value& v) { return v.is<bool>() && !v.truthy(); }},
    {"float", [](const Value& v) { return v.is<double>(); }},
    {"integer", [](const Value& v) { return v.is<int64_t>(); }},
    {"iterable", is_iterable},
    {"mapping", [](const Value& v) { return v.is<Dict>(); }},
    {"none", [](const Value& v) { return v.is<None>(); }},
    {"number", [](const Value& v) { return v.is_number(); }},
    {"odd", [](const Value& v) { return !divides(int64_t{2}, v); }},
    {"sequence", is_iterable},
    {"string", [](const Value& v) { return v.is<std::string>(); }},
    {"true", [](const Value& v) { return v.is<bool>() && v.truthy(); }},
    {"undefined", [](const Value& v) { return !v.defined(); }},
};

const std::map<std::string_view, std::string_view> kOperatorTests = {
    {"==", "=="}, {"eq", "=="}, {"equalto", "=="}, {"!=", "!="},         {"ne", "!="}, {"in", "in"},
    {"<", "<"},   {"lt", "<"},  {"lessthan", "<"}, {"<=", "<="},         {"le", "<="}, {">", ">"},
    {"gt", ">"},  {">=", ">="}, {"ge", ">="},      {"greaterthan", ">"},
};

Value range(const Arguments& arguments) {
  const auto [first, second, third] = arguments.bind("start", "stop", "step");
  const int64_t stop = (second.defined() ? second : first).integer();
  const int64_t step = third.defined() ? third.integer() : 1;
  if (step == 0) throw InputError("a range has the step 0");
  Sequence numbers;
  for (int64_t i = second.defined() ? first.integer() : 0; step > 0 ? i < stop : i > stop;) {
    Budget::spend(1);
    numbers.items.emplace_back(i);
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return numbers;
}

Dict collect(const Arguments& arguments) {
  const Value start = Arguments{arguments.positional}.bind("mapping")[0];
  Dict dict = start.defined() ? start.dict() : Dict();
  Budget::spend(dict.entries.size());
  for (const auto& [name, value] : arguments.named.entries) dict.set(name, value);
  return dict;
}

Value raise_exception(const Arguments& arguments) {
  throw InputError("it refuses the conversation with \"{}\"", to_text(arguments.bind("message")[0]));
}

}  // namespace

std::string format_time(std::time_t time, const std::string& format) {
  std::tm parts{};
  localtime_r(&time, &parts);
  std::array<char, 1024> text{};
  const size_t size = std::strftime(text.data(), text.size(), format.c_str(), &parts);
  return unicode::repaired({text.data(), size});
}

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (const auto plain = kPlainTests.find(name); plain != kPlainTests.end()) {
    arguments.match({});
    return plain->second(subject);
  }
  const Value other = arguments.bind("other")[0];
  if (const auto symbol = kOperatorTests.find(name); symbol != kOperatorTests.end()) {
    return apply_operator(symbol->second, subject, other).truthy();
  }
  if (name == "divisibleby") return divides(other, subject);
  throw InputError("the test `{}` is not supported", name);
}

Dict global_functions(std::time_t now) {
  const auto strftime_now = [now](const Arguments& given) {
    return format_time(now, given.bind("format")[0].string());
  };
  return {{
      {"dict", Function{collect}},
      {"namespace", Function{[](const Arguments& given) { return Namespace{collect(given)}; }}},
      {"raise_exception", Function{raise_exception}},
      {"range", Function{range}},
      {"strftime_now", Function{strftime_now}},
  }};
}

}  // namespace finetune::jinja
