#include "text/jinja/builtins.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/strings.h"
#include "base/unicode.h"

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
  throw InputError("the template refuses the conversation with \"{}\"", to_text(arguments.bind("message")[0]));
}

Value generator(Values items) { return Sequence{std::move(items), Sequence::Kind::Generator}; }
Value or_else(const Value& value, const Value& otherwise) { return value.defined() ? value : otherwise; }

Arguments skip(const Arguments& arguments, size_t count) {
  if (arguments.positional.size() < count) throw InputError("a filter lacks an argument");
  return {{arguments.positional.begin() + static_cast<int64_t>(count), arguments.positional.end()}, arguments.named};
}

template <typename Number>
std::optional<Number> parse_number(const Value& text) {
  return spelled_number<Number>(call_method("strip", text, {}).string());
}

// The item itself, or the part that an `attribute` argument such as "function.name" names.
Value follow(Value item, const Value& path) {
  if (!path.given()) return item;
  for (const Value& part : call_method("split", to_text(path), {{"."}}).items()) {
    const auto index = parse_number<int64_t>(part);
    item = subscript(item, index ? Value(*index) : part);
  }
  return item;
}

Value sort_key(const Value& item, const Value& path, const Value& case_sensitive) {
  const Value key = follow(item, path);
  return key.is<std::string>() && !case_sensitive.truthy() ? call_method("lower", key, {}) : key;
}

Value sort(const Value& subject, const Arguments& arguments) {
  const auto [reverse, case_sensitive, path] = arguments.bind("reverse", "case_sensitive", "attribute");
  Entries keyed;
  for (const Value& item : subject.items()) keyed.emplace_back(sort_key(item, path, case_sensitive), item);
  if (std::ranges::any_of(keyed, [](const auto& entry) { return !equal(entry.first, entry.first); }))
    throw InputError("the template sorts values that have no order");
  std::ranges::stable_sort(keyed, [descending = reverse.truthy()](const auto& a, const auto& b) {
    return descending ? less(b.first, a.first) : less(a.first, b.first);
  });
  return call_method("values", Dict{std::move(keyed)}, {});
}

Value dictsort(const Value& subject, const Arguments& arguments) {
  const auto [case_sensitive, by, reverse] = arguments.bind("case_sensitive", "by", "reverse");
  return sort(call_method("items", subject, {}), {{reverse, case_sensitive, equal(by, "value") ? "1" : "0"}});
}

template <bool Largest>
Value extreme(const Value& subject, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.bind("case_sensitive", "attribute");
  return subscript(sort(subject, {{Largest, case_sensitive, path}}), int64_t{0});
}

Value unique(const Value& subject, const Arguments& arguments) {
  const auto [case_sensitive, path] = arguments.bind("case_sensitive", "attribute");
  Dict seen;
  for (const Value& item : subject.items()) {
    const Value key = sort_key(item, path, case_sensitive);
    if (seen.find(key) == nullptr) seen.entries.emplace_back(key, item);
  }
  return generator(call_method("values", std::move(seen), {}).items());
}

template <bool Keep, bool ByAttribute>
Value select(const Value& subject, const Arguments& arguments) {
  const Arguments test = skip(arguments, ByAttribute ? 1 : 0);
  Values kept;
  for (const Value& item : subject.truthy() ? subject.items() : Values()) {
    const Value tested = ByAttribute ? follow(item, arguments.positional[0]) : item;
    const bool passes =
        test.positional.empty() ? tested.truthy() : apply_test(test.positional[0].string(), tested, skip(test, 1));
    if (passes == Keep) kept.push_back(item);
  }
  return generator(std::move(kept));
}

Value map(const Value& subject, const Arguments& arguments) {
  Values items = subject.truthy() ? subject.items() : Values();
  if (arguments.positional.empty()) {
    const auto [path, otherwise] = arguments.bind("attribute", "default");
    for (Value& item : items) item = or_else(follow(item, path), otherwise);
  } else {
    const std::string& filter = arguments.positional[0].string();
    if (filter == "map") throw InputError("a map of maps is not supported");
    const Arguments passed = skip(arguments, 1);
    for (Value& item : items) item = apply_filter(filter, item, passed);
  }
  return generator(std::move(items));
}

Value join(const Value& subject, const Arguments& arguments) {
  const auto [separator, path] = arguments.bind("d", "attribute");
  Values parts = subject.items();
  for (Value& part : parts) part = to_text(follow(part, path));
  return call_method("join", to_text(separator), {{Sequence{std::move(parts)}}});
}

Value sum(const Value& subject, const Arguments& arguments) {
  const auto [path, start] = arguments.bind("attribute", "start");
  Value total = or_else(start, int64_t{0});
  for (const Value& item : subject.items()) total = apply_operator("+", total, follow(item, path));
  return total;
}

Value with_default(const Value& subject, const Arguments& arguments) {
  const auto [otherwise, for_false] = arguments.bind("default_value", "boolean");
  return (for_false.truthy() ? subject.truthy() : subject.defined()) ? subject : or_else(otherwise, "");
}

std::string indentation(const Value& width) {
  return (width.is<std::string>() ? width : apply_operator("*", " ", width)).string();
}

Value indent(const Value& subject, const Arguments& arguments) {
  const auto [width, first, blank] = arguments.bind("width", "first", "blank");
  const std::string margin = indentation(or_else(width, int64_t{4}));
  const Values lines = call_method("split", call_method("replace", subject, {{"\r\n", "\n"}}), {{"\n"}}).items();
  std::string text;
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0) append(text, "\n");
    if (i == 0 ? first.truthy() : blank.truthy() || lines[i].truthy()) append(text, margin);
    append(text, lines[i].string());
  }
  return text;
}

// Transformers replaces Jinja's filter with json.dumps.
Value tojson(const Value& subject, const Arguments& arguments) {
  const auto [ascii, width, separators, sorted] = arguments.bind("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{std::nullopt, width.given() ? "," : ", ", ": ", ascii.truthy(), sorted.truthy()};
  if (width.given()) style.indent = indentation(width);
  if (separators.given()) {
    style.item_separator = subscript(separators, int64_t{0}).string();
    style.key_separator = subscript(separators, int64_t{1}).string();
  }
  return to_json(subject, style);
}

std::optional<double> read_float(const Value& subject) {
  if (subject.is<std::string>()) return parse_number<double>(subject);
  return subject.is_number() || !subject.defined() ? std::optional(subject.number()) : std::nullopt;
}

Value to_float(const Value& subject, const Arguments& arguments) {
  const auto number = read_float(subject);
  return number ? *number : or_else(arguments.bind("default")[0], 0.0);
}

Value to_int(const Value& subject, const Arguments& arguments) {
  const Value otherwise = or_else(arguments.bind("default")[0], int64_t{0});
  if (subject.is_integer()) return subject.integer();
  if (const auto whole = subject.is<std::string>() ? parse_number<int64_t>(subject) : std::nullopt) return *whole;
  const auto number = read_float(subject);
  return number && std::abs(*number) < 0x1p63 ? static_cast<int64_t>(*number) : otherwise;
}

Value reverse(const Value& subject) {
  if (subject.is<std::string>()) return slice(subject, None{}, None{}, int64_t{-1});
  return slice(generator(subject.items()), None{}, None{}, int64_t{-1});
}

// Unlike str.title(), the filter starts a word only after white space, a hyphen or an opening bracket.
Value title(const Value& subject) {
  std::string text;
  bool starts_word = true;
  for (const Value& letter : Value(to_text(subject)).items()) {
    text += call_method(starts_word ? "upper" : "lower", letter, {}).string();
    starts_word =
        find("-({[<", letter.string()) != std::string_view::npos || !call_method("strip", letter, {}).truthy();
  }
  return text;
}

const std::map<std::string_view, Value (*)(const Value&, const Arguments&)> kFilters = {
    {"d", with_default},
    {"default", with_default},
    {"dictsort", dictsort},
    {"float", to_float},
    {"indent", indent},
    {"int", to_int},
    {"join", join},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"replace", [](const Value& v, const Arguments& given) { return call_method("replace", to_text(v), given); }},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"sort", sort},
    {"sum", sum},
    {"tojson", tojson},
    {"trim", [](const Value& v, const Arguments& given) { return call_method("strip", to_text(v), given); }},
    {"unique", unique},
};

const std::map<std::string_view, Value (*)(const Value&)> kPlainFilters = {
    {"abs", [](const Value& v) { return apply_operator(v.number() < 0 ? "-" : "+", int64_t{0}, v); }},
    {"capitalize", [](const Value& v) { return call_method("capitalize", to_text(v), {}); }},
    {"count", [](const Value& v) { return Value(v.length()); }},
    {"first", [](const Value& v) { return subscript(Sequence{v.items()}, int64_t{0}); }},
    {"items", [](const Value& v) { return generator(v.defined() ? call_method("items", v, {}).items() : Values()); }},
    {"last", [](const Value& v) { return subscript(Sequence{v.items()}, int64_t{-1}); }},
    {"length", [](const Value& v) { return Value(v.length()); }},
    {"list", [](const Value& v) { return Value(Sequence{v.items()}); }},
    {"lower", [](const Value& v) { return call_method("lower", to_text(v), {}); }},
    {"reverse", reverse},
    {"safe", [](const Value& v) { return Value(to_text(v)); }},
    {"string", [](const Value& v) { return Value(to_text(v)); }},
    {"title", title},
    {"upper", [](const Value& v) { return call_method("upper", to_text(v), {}); }},
};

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
  if (const auto symbol = kOperatorTests.find(name); symbol != kOperatorTests.end())
    return apply_operator(symbol->second, subject, other).truthy();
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

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (const auto filter = kFilters.find(name); filter != kFilters.end()) return filter->second(subject, arguments);
  const auto plain = kPlainFilters.find(name);
  if (plain == kPlainFilters.end()) throw InputError("the filter `{}` is not supported", name);
  arguments.match({});
  return plain->second(subject);
}

}  // namespace finetune::jinja
