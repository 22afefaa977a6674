#include "text/jinja/value.h"

#include <algorithm>

#include "base/unicode.h"
#include "text/jinja/budget.h"

namespace finetune::jinja {

const Value* Dict::find(const Value& key) const {
  const auto found = std::ranges::find_if(entries, [&](const auto& entry) { return equal(entry.first, key); });
  return found == entries.end() ? nullptr : &found->second;
}

const Value* Dict::find(std::string_view key) const {
  Budget::spend_bytes(entries.size() * key.size());
  for (const auto& [name, value] : entries) {
    if (const auto* text = name.as<std::string>(); text != nullptr && *text == key) return &value;
  }
  return nullptr;
}

void Dict::set(Value key, Value value) {
  const auto found = std::ranges::find_if(entries, [&](const auto& entry) { return equal(entry.first, key); });
  if (found == entries.end()) {
    entries.emplace_back(std::move(key), std::move(value));
  } else {
    found->second = std::move(value);
  }
}

Value::Value(Undefined undefined) : data_(std::make_shared<const Undefined>(std::move(undefined))) {}
Value::Value(Function function) : data_(std::make_shared<const Function>(std::move(function))) {}
Value::Value(LongInteger number) : data_(std::make_shared<const LongInteger>(std::move(number))) {}

Value::Value(std::string text) {
  check_text_size(text.size());
  Budget::spend_bytes(text.size());
  data_ = std::make_shared<const std::string>(std::move(text));
}

Value::Value(Sequence sequence) {
  Budget::spend(sequence.items.size());
  for (const Value& item : sequence.items) depth_ = std::max(depth_, item.container_depth());
  data_ = std::make_shared<const Sequence>(std::move(sequence));
}

Value::Value(Dict dict) {
  Budget::spend(dict.entries.size());
  for (const auto& [key, value] : dict.entries)
    depth_ = std::max({depth_, key.container_depth(), value.container_depth()});
  data_ = std::make_shared<const Dict>(std::move(dict));
}

Value::Value(Namespace space) {
  for (const auto& [key, value] : space.attributes.entries) value.container_depth();
  data_ = std::make_shared<const Namespace>(std::move(space));
}

int Value::container_depth() const {
  if (is<Namespace>() || is<Function>()) throw InputError("{} inside another value is not supported", describe());
  check_depth(depth_ + 1);
  return depth_ + 1;
}

std::string Value::describe() const {
  if (const auto* undefined = as<Undefined>()) return fmt::format("the undefined `{}`", undefined->name);
  constexpr std::array kNames = {"an undefined value",
                                 "none",
                                 "a boolean",
                                 "an integer",
                                 "a float",
                                 "a string",
                                 "a list",
                                 "a dict",
                                 "a namespace",
                                 "a function",
                                 "an integer of more than 64 bits"};
  return kNames[data_.index()];
}

void Value::expected(std::string_view what) const { throw InputError("it needs {} but has {}", what, describe()); }

const std::string& Value::string() const {
  const auto* text = as<std::string>();
  if (text == nullptr) expected("a string");
  Budget::spend_bytes(text->size());  // whoever asks will read it
  return *text;
}

int64_t Value::integer() const {
  if (const auto* whole = as<int64_t>()) return *whole;
  if (const auto* truth = as<bool>()) return *truth ? 1 : 0;
  expected("an integer");
}

double Value::number() const {
  if (const auto* real = as<double>()) return *real;
  if (!is_integer()) expected("a number");
  return static_cast<double>(integer());
}

const Dict& Value::dict() const {
  const auto* found = as<Dict>();
  if (found == nullptr) expected("a dict");
  return *found;
}

Values Value::items() const {
  if (!is<std::string>() && !is<Sequence>() && !is<Dict>() && defined()) expected("something to loop over");
  Budget::spend(length());
  if (const auto* sequence = as<Sequence>()) return sequence->items;
  Values result;
  if (const auto* mapping = as<Dict>()) {
    for (const auto& [key, value] : mapping->entries) result.push_back(key);
  } else if (const auto* text = as<std::string>()) {
    for (std::string_view rest = *text; !rest.empty(); rest.remove_prefix(unicode::first(rest).size)) {
      result.emplace_back(rest.substr(0, unicode::first(rest).size));
    }
  }
  return result;
}

int64_t Value::length() const {
  if (is<std::string>()) return static_cast<int64_t>(unicode::length(string()));
  if (const auto* sequence = as<Sequence>()) return std::ssize(sequence->items);
  if (const auto* mapping = as<Dict>()) return std::ssize(mapping->entries);
  if (defined()) expected("something with a length");
  return 0;
}

bool Value::truthy() const {
  if (is_number()) return number() != 0;
  if (const auto* text = as<std::string>()) return !text->empty();
  if (const auto* sequence = as<Sequence>()) return sequence->kind == Sequence::Kind::Generator || length() > 0;
  return is<Dict>() ? length() > 0 : given();
}

bool equal(const Value& a, const Value& b) {
  Budget::spend(1);
  if (a.is<std::string>() && b.is<std::string>()) {
    return a.as<std::string>()->size() == b.as<std::string>()->size() && a.string() == *b.as<std::string>();
  }
  if (a.is_integer() && b.is_integer()) return a.integer() == b.integer();
  if (a.is_number() && b.is_number()) return a.number() == b.number();
  if (a.is<Sequence>() && b.is<Sequence>()) {
    const Sequence& left = *a.as<Sequence>();
    const Sequence& right = *b.as<Sequence>();
    return left.kind == right.kind && std::ranges::equal(left.items, right.items, equal);
  }
  if (a.is<Dict>() && b.is<Dict>()) {
    return a.length() == b.length() && std::ranges::all_of(a.dict().entries, [&](const auto& entry) {
             const Value* other = b.dict().find(entry.first);
             return other != nullptr && equal(entry.second, *other);
           });
  }
  if (a.is<LongInteger>() && b.is<LongInteger>()) return a.as<LongInteger>()->digits == b.as<LongInteger>()->digits;
  if (a.is<Namespace>()) return a.as<Namespace>() == b.as<Namespace>();
  return (a.is<None>() && b.is<None>()) || (!a.defined() && !b.defined());
}

bool less(const Value& a, const Value& b) {
  Budget::spend(1);
  if (a.is_integer() && b.is_integer()) return a.integer() < b.integer();
  if (a.is_number() && b.is_number()) return a.number() < b.number();
  if (a.is<std::string>() && b.is<std::string>()) return a.string() < b.string();
  if (!a.is<Sequence>() || !b.is<Sequence>()) throw InputError("it compares {} with {}", a.describe(), b.describe());
  const Values& left = a.as<Sequence>()->items;
  const Values& right = b.as<Sequence>()->items;
  const auto [first, second] = std::ranges::mismatch(left, right, equal);
  return second != right.end() && (first == left.end() || less(*first, *second));
}

Values Arguments::match(std::span<const std::string_view> parameters) const {
  if (positional.size() > parameters.size()) throw InputError("a call has more than {} arguments", parameters.size());
  Values values = positional;
  values.resize(parameters.size());
  for (const auto& [name, value] : named.entries) {
    Budget::spend(parameters.size());
    const auto unfilled = parameters.subspan(positional.size());
    const auto found = std::ranges::find(unfilled, std::string_view(name.string()));
    if (found == unfilled.end()) throw InputError("the argument `{}` is not supported in this call", name.string());
    values[positional.size() + (found - unfilled.begin())] = value;
  }
  return values;
}

}  // namespace finetune::jinja
