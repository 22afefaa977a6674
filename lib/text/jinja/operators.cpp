// Python's operators, indexing, and the methods of strings and dicts.

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/unicode.h"
#include "text/jinja/builtins.h"

namespace finetune::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

Value strip(std::string_view name, std::string_view text, const Arguments& arguments) {
  const Value characters = arguments.bind("chars")[0];
  const auto strips = [&](char32_t code) {
    if (!characters.given()) return is_space(code);
    std::string character;
    unicode::append(character, code);
    return find(characters.string(), character) != kNotFound;
  };
  if (name != "rstrip") text = unicode::strip_left(text, strips);
  return name == "lstrip" ? text : unicode::strip_right(text, strips);
}

// A count that is negative or left out is no limit.
size_t limit(const Value& count) { return count.defined() && count.integer() >= 0 ? count.integer() : SIZE_MAX; }

Values split_at(std::string_view text, std::string_view separator, size_t splits) {
  if (separator.empty()) throw InputError("an empty separator is not supported");
  Values parts;
  for (size_t at = 0; parts.size() < splits && (at = find(text, separator)) != kNotFound;) {
    parts.emplace_back(text.substr(0, at));
    text.remove_prefix(at + separator.size());
  }
  parts.emplace_back(text);
  return parts;
}

Values split_words(std::string_view text, size_t splits) {
  Values words;
  while (!(text = unicode::strip_left(text, is_space)).empty()) {
    const auto in_word = [&](char32_t code) { return words.size() == splits || !is_space(code); };
    const std::string_view rest = unicode::strip_left(text, in_word);
    words.emplace_back(text.substr(0, text.size() - rest.size()));
    text = rest;
  }
  return words;
}

Value split(std::string_view text, const Arguments& arguments) {
  const auto [separator, splits] = arguments.bind("sep", "maxsplit");
  return Sequence{separator.given() ? split_at(text, separator.string(), limit(splits))
                                    : split_words(text, limit(splits))};
}

std::string join(std::string_view separator, const Values& parts) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i > 0) append(text, separator);
    append(text, parts[i].string());
  }
  return text;
}

Value replace(std::string_view text, const Arguments& arguments) {
  const auto [from, to, count] = arguments.bind("old", "new", "count");
  return join(to.string(), split_at(text, from.string(), limit(count)));
}

Value has_affix(std::string_view name, std::string_view text, const Arguments& arguments) {
  const Value affixes = arguments.bind("affix")[0];
  return std::ranges::any_of(affixes.is<Sequence>() ? affixes.items() : Values{affixes}, [&](const Value& affix) {
    return name == "startswith" ? text.starts_with(affix.string()) : text.ends_with(affix.string());
  });
}

Value change_case(std::string_view name, std::string_view text) {
  std::string result;
  bool after_letter = false;
  for (const char32_t code : unicode::codes_of(text)) {
    const char32_t upper = unicode::to_upper(code);
    const char32_t lower = unicode::to_lower(code);
    const bool capital =
        name == "upper" || (name == "capitalize" && result.empty()) || (name == "title" && !after_letter);
    unicode::append(result, capital ? upper : lower);
    after_letter = upper != lower;
  }
  return result;
}

Value string_method(std::string_view name, std::string_view text, const Arguments& arguments) {
  if (name == "strip" || name == "lstrip" || name == "rstrip") return strip(name, text, arguments);
  if (name == "startswith" || name == "endswith") return has_affix(name, text, arguments);
  if (name == "upper" || name == "lower" || name == "capitalize" || name == "title") return change_case(name, text);
  if (name == "split") return split(text, arguments);
  if (name == "replace") return replace(text, arguments);
  if (name == "join") return join(text, arguments.bind("iterable")[0].items());
  if (name == "count") return int64_t{std::ssize(split_at(text, arguments.bind("sub")[0].string(), SIZE_MAX)) - 1};
  if (name == "find") {
    const size_t at = find(text, arguments.bind("sub")[0].string());
    return at == kNotFound ? int64_t{-1} : static_cast<int64_t>(unicode::length(text.substr(0, at)));
  }
  throw InputError("the method `{}` of a string is not supported", name);
}

bool is_dict_method(std::string_view name) {
  return name == "get" || name == "items" || name == "keys" || name == "values";
}

Value dict_method(std::string_view name, const Dict& dict, const Arguments& arguments) {
  if (name == "get") {
    const Value* found = dict.find(arguments.bind("key", "default")[0]);
    if (found != nullptr) return *found;
    return arguments.positional.size() == 2 ? arguments.positional[1] : None{};
  }
  Sequence result;
  for (const auto& [key, value] : dict.entries) {
    if (name == "items") {
      result.items.emplace_back(Sequence{{key, value}, Sequence::Kind::Tuple});
    } else {
      result.items.push_back(name == "keys" ? key : value);
    }
  }
  return result;
}

bool contains(const Value& container, const Value& item) {
  if (container.is<std::string>()) return find(container.string(), item.string()) != std::string_view::npos;
  if (container.is<Dict>()) return container.dict().find(item) != nullptr;
  return std::ranges::any_of(container.items(), [&](const Value& other) { return equal(other, item); });
}

// Division rounds down, as in Python.
int64_t integer_arithmetic(std::string_view symbol, int64_t a, int64_t b) {
  int64_t result = 0;
  bool overflows = false;
  if (symbol == "+") {
    overflows = __builtin_add_overflow(a, b, &result);
  } else if (symbol == "-") {
    overflows = __builtin_sub_overflow(a, b, &result);
  } else if (symbol == "*") {
    overflows = __builtin_mul_overflow(a, b, &result);
  } else if (symbol == "**") {
    Budget::spend(b);
    for (result = 1; b > 0 && !overflows; --b) overflows = __builtin_mul_overflow(result, a, &result);
  } else if (a == INT64_MIN && b == -1) {
    overflows = true;
  } else {
    const int64_t borrow = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;
    result = symbol == "//" ? a / b - borrow : a % b + borrow * b;
  }
  if (overflows) throw InputError("an integer outgrows 64 bits");
  return result;
}

Value arithmetic(std::string_view symbol, const Value& left, const Value& right) {
  const double a = left.number();
  const double b = right.number();
  if (b == 0 && (symbol == "/" || symbol == "//" || symbol == "%")) throw InputError("the template divides by zero");
  if (symbol == "/") return a / b;
  if (left.is_integer() && right.is_integer() && (symbol != "**" || b >= 0))
    return integer_arithmetic(symbol, left.integer(), right.integer());
  if (symbol == "+") return a + b;
  if (symbol == "-") return a - b;
  if (symbol == "*") return a * b;
  if (symbol == "**") return std::pow(a, b);
  const double remainder = std::fmod(a, b);
  const double wrapped = remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder;
  return symbol == "%" ? wrapped : std::round((a - wrapped) / b);
}

Value repeat(const Value& unit, int64_t count) {
  count = std::max<int64_t>(count, 0);
  Budget::spend(count);
  if (const auto* sequence = unit.as<Sequence>()) {
    Sequence result{.kind = sequence->kind};
    for (int64_t i = 0; i < count; ++i) std::ranges::move(unit.items(), std::back_inserter(result.items));
    return result;
  }
  const std::string& text = unit.string();
  std::string result;
  for (int64_t i = 0; i < count; ++i) append(result, text);
  return result;
}

template <typename Items>
Items slice_items(const Items& items, const Value& start, const Value& stop, const Value& step) {
  const int64_t size = std::ssize(items);
  const int64_t stride = step.is<None>() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) throw InputError("a slice has the step 0");
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto place = [&](const Value& bound, int64_t otherwise) {
    if (bound.is<None>()) return otherwise;
    return std::clamp(bound.integer() < 0 ? bound.integer() + size : bound.integer(), low, high);
  };
  const int64_t end = place(stop, stride > 0 ? high : low);
  Items result;
  for (int64_t i = place(start, stride > 0 ? low : high); stride > 0 ? i < end : i > end; i += stride)
    result.push_back(items[i]);
  return result;
}

void check_defined(const Value& object) {
  if (!object.defined()) throw InputError("the template looks inside {}", object.describe());
}

Value member(const Value& object, std::string_view name) {
  check_defined(object);
  const Dict* dict = object.is<Namespace>() ? &object.as<Namespace>()->attributes : object.as<Dict>();
  const Value* found = dict == nullptr ? nullptr : dict->find(name);
  return found == nullptr ? Value(Undefined{std::string(name.substr(0, kBytesPerStep))}) : *found;
}

}  // namespace

Value call_method(std::string_view name, const Value& object, const Arguments& arguments) {
  if (object.is<std::string>()) return string_method(name, object.string(), arguments);
  if (object.is<Dict>() && is_dict_method(name)) return dict_method(name, object.dict(), arguments);
  throw InputError("the method `{}` of {} is not supported", name, object.describe());
}

bool is_space(char32_t code) { return unicode::is_white_space(code) || (code >= 0x1C && code <= 0x1F); }

size_t find(std::string_view text, std::string_view part) {
  const void* found = memmem(text.data(), text.size(), part.data(), part.size());
  return found == nullptr ? kNotFound : static_cast<const char*>(found) - text.data();
}

Value apply_operator(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==" || symbol == "!=") return equal(left, right) == (symbol == "==");
  if (symbol == "in" || symbol == "not in") return contains(right, left) == (symbol == "in");
  if (symbol[0] == '<' || symbol[0] == '>') {
    const bool strictly = symbol[0] == '<' ? less(left, right) : less(right, left);
    return strictly || (symbol.ends_with('=') && equal(left, right));
  }
  if (symbol == "~" || (symbol == "+" && left.is<std::string>() && right.is<std::string>()))
    return to_text(left) + to_text(right);
  if (left.is_number() && right.is_number()) return arithmetic(symbol, left, right);
  if (symbol == "+" && left.is<Sequence>() && right.is<Sequence>()) {
    Sequence joined = *left.as<Sequence>();
    std::ranges::copy(right.as<Sequence>()->items, std::back_inserter(joined.items));
    return joined;
  }
  if (symbol == "*" && right.is_integer()) return repeat(left, right.integer());
  if (symbol == "*" && left.is_integer()) return repeat(right, left.integer());
  throw InputError("`{}` is not supported between {} and {}", symbol, left.describe(), right.describe());
}

// With a dot, a dict's methods hide its keys: `schema.items` is never the entry "items".
Value attribute(const Value& object, std::string_view name) {
  if (!object.is<Dict>() || !is_dict_method(name)) return member(object, name);
  return Function{[object, method = std::string(name)](const Arguments& arguments) {
    return call_method(method, object, arguments);
  }};
}

Value subscript(const Value& object, const Value& index) {
  if (index.is<std::string>()) return member(object, index.string());
  check_defined(object);
  if (const auto* dict = object.as<Dict>()) {
    if (const Value* found = dict->find(index)) return *found;
  } else if (index.is_integer() && (object.is<Sequence>() || object.is<std::string>())) {
    const int64_t size = object.length();
    const int64_t at = index.integer() < 0 ? index.integer() + size : index.integer();
    if (at >= 0 && at < size)
      return object.is<Sequence>() ? object.as<Sequence>()->items[at] : slice(object, at, at + 1, None{});
  }
  return Undefined{index.is_integer() ? fmt::format("[{}]", index.integer()) : "[]"};
}

Value slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (const auto* sequence = object.as<Sequence>())
    return Sequence{slice_items(sequence->items, start, stop, step), sequence->kind};
  const std::u32string codes = unicode::codes_of(object.string());
  Budget::spend_bytes(codes.size() * sizeof(char32_t));
  std::string text;
  for (const char32_t code : slice_items(codes, start, stop, step)) unicode::append(text, code);
  return text;
}

}  // namespace finetune::jinja
