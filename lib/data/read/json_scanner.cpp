#include "data/read/json_scanner.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "base/unicode.h"

namespace finetune {
namespace {

constexpr int kMaxDepth = 128;
constexpr std::string_view kEscapeLetters = "\"\\bfnrt/";
constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t/";

bool needs_escape(char letter) { return letter == '"' || letter == '\\' || static_cast<uint8_t>(letter) < 0x20; }

bool skip_one_of(std::string_view& text, std::string_view letters) {
  const bool found = !text.empty() && letters.find(text[0]) != std::string_view::npos;
  text.remove_prefix(found ? 1 : 0);
  return found;
}

bool skip_digits(std::string_view& text) {
  const size_t size = text.size();
  while (!text.empty() && text[0] >= '0' && text[0] <= '9') text.remove_prefix(1);
  return text.size() < size;
}

bool is_number(std::string_view word) {
  skip_one_of(word, "-");
  if (!skip_one_of(word, "0") && !skip_digits(word)) return false;
  if (skip_one_of(word, ".") && !skip_digits(word)) return false;
  if (!skip_one_of(word, "eE")) return word.empty();
  skip_one_of(word, "+-");
  return skip_digits(word) && word.empty();
}

// A scanner at the member or item that `step` names, inside the value at `scanner`.
std::optional<JsonScanner> step_into(JsonScanner scanner, const std::string& step) {
  std::vector<JsonScanner> found;
  int64_t index = -1;  // the last, if a key is repeated
  const auto visit = [&](bool counts) {
    if (counts) found.push_back(scanner);
    scanner.skip_value();
  };
  const char* end = step.data() + step.size();
  if (scanner.peek() == '{') {
    scanner.each_member([&](const std::string& key) { visit(key == step); });
  } else if (scanner.peek() == '[' && std::from_chars(step.data(), end, index).ptr == end) {
    scanner.each_item([&] { visit(true); });
  }
  if (index < 0) index += std::ssize(found);
  return index >= 0 && index < std::ssize(found) ? std::optional(found[index]) : std::nullopt;
}

}  // namespace

char JsonScanner::peek() {
  for (; at_ < text_.size(); ++at_) {
    const char letter = text_[at_];
    if (letter != ' ' && letter != '\n' && letter != '\t' && letter != '\r') return letter;
    line_ += letter == '\n' ? 1 : 0;
  }
  return '\0';
}

bool JsonScanner::take(char wanted) {
  const bool found = peek() == wanted;
  at_ += found ? 1 : 0;
  return found;
}

void JsonScanner::fail(std::string_view expected) const {
  const std::string_view rest = text_.substr(at_);
  const std::string_view line = rest.substr(0, rest.find('\n'));
  if (line.starts_with("//") || line.starts_with('#'))
    throw InputError("{}, line {}: a comment, which JSON does not allow. Remove it.", file_, line_);
  const std::string end = rest.empty() ? "the end of the file" : "the end of the line";
  throw InputError("{}, line {}: expected {} in the JSON, but found {}. Repair or remove the row.", file_, line_,
                   expected, line.empty() ? end : excerpt(line));
}

void JsonScanner::each_between(char open, char close, const std::function<void()>& read_part) {
  if (!take(open)) fail(open == '[' ? "a list, [...]," : "an object, {...},");
  if (++depth_ > kMaxDepth) fail(fmt::format("at most {} levels of nesting", kMaxDepth));
  while (!take(close)) {  // so a comma may trail, as it often does after editing by hand
    read_part();
    const size_t end = at_;
    const int64_t end_line = line_;
    if (take(',') || peek() == close) continue;
    at_ = end;  // report the line where the value ends, not that of the next token
    line_ = end_line;
    fail(fmt::format("',' or '{}'", close));
  }
  --depth_;
}

void JsonScanner::each_member(const std::function<void(std::string&)>& read_member) {
  each_between('{', '}', [&] {
    std::string key;
    read_string(key);
    if (!take(':')) fail("':'");
    read_member(key);
  });
}

Cell::Kind JsonScanner::read_cell(std::string& text) {
  text.clear();
  if (peek() == '"') {
    read_string(text);
    return Cell::Kind::Text;
  }
  append_value(text);
  if (text != "null") return Cell::Kind::Json;
  text.clear();
  return Cell::Kind::Missing;
}

void JsonScanner::append_value(std::string& json) {
  const char first = peek();
  const char* separator = "";
  if (first == '"') {
    std::string text;
    read_string(text);
    append_json_string(json, text);
  } else if (first == '[') {
    json += '[';
    each_item([&] { append_value(json.append(std::exchange(separator, ", "))); });
    json += ']';
  } else if (first == '{') {
    json += '{';
    each_member([&](const std::string& key) {
      append_json_string(json.append(std::exchange(separator, ", ")), key);
      append_value(json.append(": "));
    });
    json += '}';
  } else {
    json += read_word();
  }
}

void JsonScanner::read_string(std::string& text) {
  if (!take('"')) fail("text in double quotes");
  while (true) {
    const size_t start = at_;
    while (at_ < text_.size() && (!needs_escape(text_[at_]) || text_[at_] == '\t')) ++at_;
    text += text_.substr(start, at_ - start);
    const char stop = at_ < text_.size() ? text_[at_] : '\0';
    if (stop != '"' && stop != '\\') fail("a closing quote (a line break in text is written \\n)");
    ++at_;
    if (stop == '"') return;
    append_escaped(text);
  }
}

void JsonScanner::append_escaped(std::string& text) {
  const char letter = at_ < text_.size() ? text_[at_] : '\0';
  const size_t simple = kEscapeLetters.find(letter);
  if (simple == std::string_view::npos && letter != 'u') fail(R"(an escape after \ (a backslash is written \\))");
  ++at_;
  if (letter != 'u') return text.push_back(kEscaped[simple]);
  char32_t character = read_hex();
  if (character >= 0xD800 && character < 0xE000) {
    const bool pairs = character < 0xDC00 && text_.substr(at_).starts_with("\\u");
    at_ += pairs ? 2 : 0;
    const char32_t low = pairs ? read_hex() : 0;
    if (low < 0xDC00 || low >= 0xE000) fail("the other half of a surrogate pair (an emoji was cut in two)");
    character = 0x10000 + ((character - 0xD800) << 10) + (low - 0xDC00);
  }
  unicode::append(text, character);
}

char32_t JsonScanner::read_hex() {
  const std::string_view digits = text_.substr(at_, 4);
  const std::optional<uint32_t> value = spelled_number<uint32_t>(digits, 16);
  if (digits.size() != 4 || !value) fail("four hex digits");
  at_ += 4;
  return *value;
}

std::string_view JsonScanner::read_word() {
  const std::string_view rest = text_.substr(at_);
  const std::string_view word(rest.begin(), std::ranges::find_if_not(rest, [](uint8_t letter) {
                                return std::isalnum(letter) != 0 || letter == '-' || letter == '+' || letter == '.';
                              }));
  if (!is_number(word) && word != "true" && word != "false" && word != "null" && word != "NaN" && word != "Infinity" &&
      word != "-Infinity") {
    fail("a value");
  }
  at_ += word.size();
  return word == "NaN" ? "null" : word;
}

void append_json_string(std::string& json, std::string_view text) {
  json += '"';
  for (const char letter : text) {
    if (!needs_escape(letter)) {
      json += letter;
    } else if (const size_t simple = kEscaped.find(letter); simple != std::string_view::npos) {
      json += {'\\', kEscapeLetters[simple]};
    } else {
      json += fmt::format("\\u{:04x}", static_cast<int>(letter));
    }
  }
  json += '"';
}

std::vector<std::string> field_path(std::string_view name) {
  std::string dotted(name);
  std::erase(dotted, ']');
  std::ranges::replace(dotted, '[', '.');
  std::vector<std::string> path = split(dotted, '.');
  return std::ranges::count(path, "") > 0 ? std::vector{std::string(name)} : path;
}

Cell field_of(Cell cell, std::span<const std::string> path, std::string& text) try {
  std::optional<JsonScanner> scanner = JsonScanner(cell.text, "");
  for (const std::string& step : path) {
    scanner = step_into(*scanner, step);
    if (!scanner) return {};
  }
  const Cell::Kind kind = scanner->read_cell(text);
  return {kind, text};
} catch (const InputError&) {
  return {};  // the cell is plain text that starts like JSON
}

}  // namespace finetune
