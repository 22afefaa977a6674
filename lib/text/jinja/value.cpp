#include "text/jinja/value.h"

#include <algorithm>
#include <cmath>

#include "base/unicode.h"

namespace finetune::jinja {
namespace {

void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes) throw InputError("the template makes a text of more than {} MiB", kMaxTextBytes >> 20);
}

std::string float_text(double number) {
  if (std::isnan(number)) return "nan";
  const std::string text = fmt::format("{}", number);
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

// `escape` gives the text for a character that has no short escape, or an empty string to leave the character as is.
template <typename Escape>
std::string quoted(std::string_view text, char quote, const Escape& escape) {
  std::string result(1, quote);
  while (!text.empty()) {
    const unicode::Character next = unicode::first(text);
    if (text[0] == quote || text[0] == '\\') {
      result += {'\\', text[0]};
    } else if (const size_t control = std::string_view("\n\r\t").find(text[0]); control != std::string_view::npos) {
      result += {'\\', "nrt"[control]};
    } else if (const std::string escaped = escape(static_cast<uint32_t>(next.code)); !escaped.empty()) {
      append(result, escaped);
    } else {
      result += text.substr(0, next.size);
    }
    text.remove_prefix(next.size);
  }
  return result + quote;
}

std::string python_string(const std::string& text) {
  const bool prefers_double = text.find('\'') != std::string::npos && text.find('"') == std::string::npos;
  return quoted(text, prefers_double ? '"' : '\'', [](uint32_t code) -> std::string {
    if (unicode::is_printable(code)) return {};
    if (code <= 0xFF) return fmt::format("\\x{:02x}", code);
    return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  });
}

std::string json_string(const std::string& text, bool ensure_ascii) {
  return quoted(text, '"', [&](uint32_t code) -> std::string {
    if (code == '\b') return "\\b";
    if (code == '\f') return "\\f";
    if (code >= ' ' && (code < 0x7F || !ensure_ascii)) return {};
    if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
    return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
  });
}

std::string repr(const Value& value) {
  if (value.is<std::string>()) return python_string(value.string());
  return value.defined() ? to_text(value) : "Undefined";
}

std::string sequence_text(const Sequence& sequence) {
  if (sequence.kind == Sequence::Kind::Generator)
    throw InputError("the template prints a generator, which needs `| list` first");
  std::string inside;
  for (const Value& item : sequence.items) append(inside, (inside.empty() ? "" : ", ") + repr(item));
  if (sequence.kind == Sequence::Kind::List) return "[" + inside + "]";
  return "(" + inside + (sequence.items.size() == 1 ? ",)" : ")");
}

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}
  std::string take() { return std::move(text_); }

  void write(const Value& value) {
    if (const auto* sequence = value.as<Sequence>()) {
      write_items("[", sequence->items, "]", [&](const Value& item) { write(item); });
    } else if (const auto* dict = value.as<Dict>()) {
      Entries entries = dict->entries;
      if (style_.sort_keys) std::ranges::stable_sort(entries, less, &Entries::value_type::first);
      write_items("{", entries, "}", [&](const auto& entry) {
        write(entry.first.template is<std::string>() ? entry.first : Value(scalar(entry.first)));
        append(text_, style_.key_separator);
        write(entry.second);
      });
    } else {
      append(text_, scalar(value));
    }
  }

 private:
  std::string scalar(const Value& value) const {
    if (value.is<std::string>()) return json_string(value.string(), style_.ensure_ascii);
    if (value.is<None>()) return "null";
    if (value.is<bool>()) return value.truthy() ? "true" : "false";
    if (value.is<LongInteger>()) return to_text(value);
    if (!value.is_number() || !std::isfinite(value.number())) throw InputError("JSON cannot hold {}", value.describe());
    return to_text(value);
  }

  void break_line() {
    if (!style_.indent) return;
    append(text_, "\n");
    for (int i = 0; i < level_; ++i) append(text_, *style_.indent);
  }

  template <typename Items, typename Write>
  void write_items(const char* opening, const Items& items, const char* closing, const Write& write_item) {
    append(text_, opening);
    ++level_;
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) append(text_, style_.item_separator);
      break_line();
      write_item(items[i]);
    }
    --level_;
    if (!items.empty()) break_line();
    append(text_, closing);
  }

  const JsonStyle& style_;
  std::string text_;
  int level_ = 0;
};

}  // namespace

void Budget::spend(size_t steps) {
  if (current == nullptr) return;
  if (steps > current->steps_ - current->spent_)
    throw InputError("the template takes more than {} steps", current->steps_);
  current->spent_ += steps;
}

void check_depth(int depth) {
  if (depth > kMaxDepth) throw InputError("the template nests more than {} levels deep", kMaxDepth);
}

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
  for (auto& [name, held] : entries) {
    if (!equal(name, key)) continue;
    held = std::move(value);
    return;
  }
  entries.emplace_back(std::move(key), std::move(value));
}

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
  if (is<LongInteger>()) return "an integer of more than 64 bits";
  constexpr std::array kNames = {"an undefined value", "none",   "a boolean", "an integer",  "a float",
                                 "a string",           "a list", "a dict",    "a namespace", "a function"};
  return kNames.at(data_.index());
}

void Value::expected(std::string_view what) const {
  throw InputError("the template needs {} but has {}", what, describe());
}

const std::string& Value::string() const {
  const auto* text = as<std::string>();
  if (text == nullptr) expected("a string");
  Budget::spend_bytes(text->size());  // the caller is about to read the text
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
  if (const auto* found = as<Dict>()) return *found;
  expected("a dict");
}

Values Value::items() const {
  if (!is<std::string>() && !is<Sequence>() && !is<Dict>() && defined()) expected("something to loop over");
  Budget::spend(length());
  if (const auto* sequence = as<Sequence>()) return sequence->items;
  Values result;
  if (const auto* mapping = as<Dict>()) {
    for (const auto& [key, value] : mapping->entries) result.push_back(key);
  } else if (const auto* text = as<std::string>()) {
    for (std::string_view rest = *text; !rest.empty(); rest.remove_prefix(unicode::first(rest).size))
      result.emplace_back(rest.substr(0, unicode::first(rest).size));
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
  if (a.is<std::string>() && b.is<std::string>())
    return a.as<std::string>()->size() == b.as<std::string>()->size() && a.string() == *b.as<std::string>();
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
  if (!a.is<Sequence>() || !b.is<Sequence>())
    throw InputError("the template compares {} with {}", a.describe(), b.describe());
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

OrderedJson parse_exactly(std::string_view text) try {
  return parse_ordered_json(text, "", /*long_integers=*/true);
} catch (const InputError&) {
  return OrderedJson::value_t::discarded;
}

Value from_json(const OrderedJson& json) {
  if (json.is_string()) return json.get<std::string>();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_binary()) return LongInteger{{json.get_binary().begin(), json.get_binary().end()}};
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) return LongInteger{json.dump()};
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number()) return json.get<int64_t>();
  if (json.is_array()) {
    Sequence list;
    for (const OrderedJson& item : json) list.items.push_back(from_json(item));
    return list;
  }
  if (!json.is_object()) return None{};
  Dict dict;
  for (const auto& [key, value] : json.get_ref<const OrderedJson::object_t&>())
    dict.entries.emplace_back(key, from_json(value));
  return dict;
}

void append(std::string& text, std::string_view more) {
  check_text_size(text.size() + more.size());
  Budget::spend_bytes(more.size());
  text += more;
}

std::string to_text(const Value& value) {
  if (value.is<std::string>()) return value.string();
  if (!value.defined()) return "";
  if (value.is<None>()) return "None";
  if (value.is<bool>()) return value.truthy() ? "True" : "False";
  if (value.is<int64_t>()) return std::to_string(value.integer());
  if (const auto* number = value.as<LongInteger>()) return number->digits;
  if (value.is<double>()) return float_text(value.number());
  if (const auto* sequence = value.as<Sequence>()) return sequence_text(*sequence);
  if (!value.is<Dict>()) throw InputError("the template prints {}", value.describe());
  std::string inside;
  for (const auto& [key, item] : value.dict().entries)
    append(inside, (inside.empty() ? "" : ", ") + repr(key) + ": " + repr(item));
  return "{" + inside + "}";
}

std::string to_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value);
  return writer.take();
}

}  // namespace finetune::jinja
