#include "text/jinja/print.h"

#include <algorithm>
#include <cmath>

#include "base/unicode.h"
#include "text/jinja/budget.h"

namespace finetune::jinja {
namespace {

std::string float_text(double number) {
  if (std::isnan(number)) return "nan";
  const std::string text = fmt::format("{}", number);
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

// `escape` gives the text for a character that has no short escape, or nothing if it stands for itself.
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
  if (sequence.kind == Sequence::Kind::Generator) throw InputError("it prints a generator, which needs `| list` first");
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
  if (!value.is<Dict>()) throw InputError("it prints {}", value.describe());
  std::string inside;
  for (const auto& [key, item] : value.dict().entries) {
    append(inside, (inside.empty() ? "" : ", ") + repr(key) + ": " + repr(item));
  }
  return "{" + inside + "}";
}

std::string to_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value);
  return writer.take();
}

}  // namespace finetune::jinja
