#include <algorithm>

#include "base/strings.h"
#include "base/unicode.h"
#include "text/jinja/builtins.h"
#include "text/jinja/template.h"

namespace finetune::jinja {
namespace {

using TokenKind = Token::Kind;
constexpr size_t kNone = std::string_view::npos;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_name_part(char letter) {
  return is_digit(letter) || letter == '_' || (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z');
}

// As in Jinja, every line break becomes "\n", and one final line break is dropped.
std::string unify_newlines(std::string_view source) {
  std::string text(source);
  replace_all(text, "\r\n", "\n");
  replace_all(text, "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : rest_(source), line_(line) {}

  std::vector<Token> run() {
    for (read_text(); !rest_.empty(); read_text()) {
      const char kind = take(2)[1];
      if (peek() == '-' || peek() == '+') take(1);
      kind == '#' ? skip_comment() : read_tag(kind == '%');
    }
    add(TokenKind::End, "the end");
    return std::move(tokens_);
  }

 private:
  char peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }
  void add(TokenKind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    return taken;
  }

  void skip_spaces() { take(rest_.size() - unicode::strip_left(rest_, is_space).size()); }

  // Reads up to the next tag, without the white space that the tag removes.
  void read_text() {
    size_t tag = 0;
    while (tag < rest_.size() && (peek(tag) != '{' || std::string_view("{%#").find(peek(tag + 1)) == kNone)) ++tag;
    const bool starts_line = at_line_start_;
    std::string_view text = take(tag);
    const std::string_view stripped = unicode::strip_right(text, is_space);
    if (peek(2) == '-') {
      text = stripped;
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const size_t last_line = text.rfind('\n') + 1;
      if (stripped.size() <= last_line && (last_line > 0 || starts_line)) text = text.substr(0, last_line);
    }
    if (!text.empty()) add(TokenKind::Text, text);
  }

  void trim_after_tag(char sign, bool block) {
    if (sign == '-') skip_spaces();
    if (sign != '-' && sign != '+' && block && peek() == '\n') take(1);
  }

  void skip_comment() {
    const size_t end = rest_.find("#}");
    if (end == kNone) throw InputError("a comment is never closed");
    const char sign = end > 0 ? peek(end - 1) : ' ';
    take(end + 2);
    trim_after_tag(sign, true);
  }

  void read_tag(bool block) {
    const std::string_view closing = block ? "%}" : "}}";
    add(TokenKind::Symbol, block ? "{%" : "{{");
    for (open_braces_ = 0;; read_token()) {
      skip_spaces();
      if (rest_.empty()) throw InputError("a tag lacks its `{}`", closing);
      const char sign = peek();
      const size_t signs = sign == '-' || (sign == '+' && block) ? 1 : 0;
      if (open_braces_ > 0 || !rest_.substr(signs).starts_with(closing)) continue;
      add(TokenKind::Symbol, closing);
      take(signs + 2);
      trim_after_tag(sign, block);
      return;
    }
  }

  void read_token() {
    if (peek() == '\'' || peek() == '"') {
      read_string();
    } else if (is_digit(peek())) {
      read_number();
    } else if (is_name_part(peek())) {
      add(TokenKind::Name, take(std::ranges::find_if_not(rest_, is_name_part) - rest_.begin()));
    } else {
      read_symbol();
    }
  }

  void read_symbol() {
    constexpr std::array kPairs = {"==", "!=", "<=", ">=", "//", "**"};
    const bool pair = std::ranges::any_of(kPairs, [&](const char* symbol) { return rest_.starts_with(symbol); });
    if (peek() == '{' || peek() == '}') open_braces_ += peek() == '{' ? 1 : -1;
    add(TokenKind::Symbol, take(pair ? 2 : unicode::first(rest_).size));
  }

  void read_number() {
    const auto digits_end = [&](size_t at) {
      while (is_digit(peek(at)) || (peek(at) == '_' && is_digit(peek(at + 1)))) ++at;
      return at;
    };
    const size_t whole = digits_end(0);
    size_t end = whole;
    if (tokens_.back().kind != TokenKind::Symbol || tokens_.back().text != ".") {  // `a.0.1` is two subscripts
      if (peek(end) == '.' && is_digit(peek(end + 1))) end = digits_end(end + 1);
      const size_t exponent = end + (peek(end + 1) == '-' || peek(end + 1) == '+' ? 2 : 1);
      if ((peek(end) == 'e' || peek(end) == 'E') && is_digit(peek(exponent))) end = digits_end(exponent);
    }
    add(end == whole ? TokenKind::Integer : TokenKind::Float, take(end));
    std::erase(tokens_.back().text, '_');
  }

  void read_string() {
    const char quote = take(1)[0];
    std::string text;
    while (peek() != quote) {
      if (rest_.empty()) throw InputError("a string is never closed");
      const char letter = take(1)[0];
      letter == '\\' ? read_escape(text) : text.push_back(letter);
    }
    take(1);
    add(TokenKind::String, text);
  }

  void read_escape(std::string& text) {
    if (const size_t simple = std::string_view("\\'\"abfnrtv").find(peek()); simple != kNone) {
      text += "\\'\"\a\b\f\n\r\t\v"[simple];
      take(1);
    } else if (const size_t hex = std::string_view("xuU").find(peek()); hex != kNone) {
      take(1);
      read_code(text, size_t{2} << hex, 16);
    } else if (peek() >= '0' && peek() <= '7') {
      read_code(text, std::min<size_t>(3, rest_.find_first_not_of("01234567")), 8);
    } else if (peek() == '\n') {
      take(1);
    } else {
      text += '\\';
    }
  }

  void read_code(std::string& text, size_t count, int base) {
    const std::string_view digits = take(count);
    const uint32_t code = spelled_number<uint32_t>(digits, base).value_or(UINT32_MAX);
    if (digits.size() != count || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF))
      throw InputError("an escape in a string is no character");
    unicode::append(text, code);
  }

  std::string_view rest_;
  int& line_;
  bool at_line_start_ = true;
  int open_braces_ = 0;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, int& line) {
  const std::string text = unify_newlines(source);
  return Lexer(text, line).run();
}

}  // namespace finetune::jinja
