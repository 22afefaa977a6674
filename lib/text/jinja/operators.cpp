#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/unicode.h"
#include "text/jinja/budget.h"
#include "text/jinja/methods.h"
#include "text/jinja/print.h"

namespace finetune::jinja {
namespace {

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
  if (b == 0 && (symbol == "/" || symbol == "//" || symbol == "%")) throw InputError("it divides by zero");
  if (symbol == "/") return a / b;
  if (left.is_integer() && right.is_integer() && (symbol != "**" || b >= 0)) {
    return integer_arithmetic(symbol, left.integer(), right.integer());
  }
  if (symbol == "+") return a + b;
  if (symbol == "-") return a - b;
  if (symbol == "*") return a * b;
  if (symbol == "**") return std::pow(a, b);
  const double remainder = std::fmod(a, b);
  const double wrapped = remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder;
  return symbol == "%" ? wrapped : std::round((a - wrapped) / b);
}

Value concatenate(const Sequence& left, const Sequence& right) {
  Sequence result = left;
  result.items.insert(result.items.end(), right.items.begin(), right.items.end());
  return result;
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
  for (int64_t i = place(start, stride > 0 ? low : high); stride > 0 ? i < end : i > end; i += stride) {
    result.push_back(items[i]);
  }
  return result;
}

void check_defined(const Value& object) {
  if (!object.defined()) throw InputError("it looks inside {}", object.describe());
}

Value member(const Value& object, std::string_view name) {
  check_defined(object);
  const Dict* dict = object.is<Namespace>() ? &object.as<Namespace>()->attributes : object.as<Dict>();
  const Value* found = dict == nullptr ? nullptr : dict->find(name);
  return found == nullptr ? Value(Undefined{std::string(name.substr(0, kBytesPerStep))}) : *found;
}

}  // namespace

Value apply_operator(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==" || symbol == "!=") return equal(left, right) == (symbol == "==");
  if (symbol == "in" || symbol == "not in") return contains(right, left) == (symbol == "in");
  if (symbol[0] == '<' || symbol[0] == '>') {
    const bool strictly = symbol[0] == '<' ? less(left, right) : less(right, left);
    return strictly || (symbol.ends_with('=') && equal(left, right));
  }
  if (symbol == "~" || (symbol == "+" && left.is<std::string>() && right.is<std::string>())) {
    return to_text(left) + to_text(right);
  }
  if (left.is_number() && right.is_number()) return arithmetic(symbol, left, right);
  if (symbol == "+" && left.is<Sequence>() && right.is<Sequence>()) {
    return concatenate(*left.as<Sequence>(), *right.as<Sequence>());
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
    if (at >= 0 && at < size) {
      return object.is<Sequence>() ? object.as<Sequence>()->items[at] : slice(object, at, at + 1, None{});
    }
  }
  return Undefined{index.is_integer() ? fmt::format("[{}]", index.integer()) : "[]"};
}

Value slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (const auto* sequence = object.as<Sequence>()) {
    return Sequence{slice_items(sequence->items, start, stop, step), sequence->kind};
  }
  std::u32string codes;
  for (std::string_view rest = object.string(); !rest.empty(); rest.remove_prefix(unicode::first(rest).size)) {
    codes += unicode::first(rest).code;
  }
  Budget::spend_bytes(codes.size() * sizeof(char32_t));
  std::string text;
  for (const char32_t code : slice_items(codes, start, stop, step)) unicode::append(text, code);
  return text;
}

}  // namespace finetune::jinja
