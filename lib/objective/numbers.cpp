#include "objective/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "base/strings.h"
#include "base/unicode.h"

namespace finetune {
namespace {

// Rewrites digits, minus signs and slashes in ASCII. ½ becomes " 1/2", so that 1½ is a mixed number.
std::string plain_notation(std::string_view text) {
  std::string plain;
  for (; !text.empty(); text.remove_prefix(unicode::first(text).size)) {
    const unicode::Character letter = unicode::first(text);
    const std::string_view own = text.substr(0, letter.size);
    const bool fraction = (letter.code >= U'¼' && letter.code <= U'¾') || (letter.code >= U'⅐' && letter.code <= U'⅞');
    const bool full_width = letter.code >= U'！' && letter.code <= U'～';
    if (fraction && !plain.empty() && plain.back() >= '0' && plain.back() <= '9') plain += ' ';
    plain += fraction || full_width ? unicode::normalize(own, {.composed = true, .compatible = true}) : own;
  }
  for (const char* minus : {"\u2212", "\u2013"}) replace_all(plain, minus, "-");
  for (const char* fraction : {"\\dfrac", "\\tfrac"}) replace_all(plain, fraction, "\\frac");
  for (const char* slash : {"\u2044", " / "}) replace_all(plain, slash, "/");
  replace_all(plain, "{,}", ",");
  return plain;
}

// A fraction stays in two parts until the end, so that 1 1/3 and 4/3 round alike.
struct Ratio {
  double over;
  double under = 1;
};

class NumberReader {
 public:
  explicit NumberReader(std::string_view text) : text_(text) {}

  std::optional<double> last() {
    std::optional<double> found;
    while (at_ < text_.size()) {
      const size_t start = at_;
      const std::optional<Ratio> number = mixed_number();
      if (!number) {
        at_ = start + 1;
        continue;
      }
      const bool negative = start > 0 && text_[start - 1] == '-' && !follows_word(start - 1);
      const bool whole = !is_operand(text_.substr(0, start - (negative ? 1 : 0))) && number->under != 0;
      found = whole ? (negative ? -1 : 1) * number->over / number->under : NAN;
    }
    return found;
  }

 private:
  static bool is_operand(std::string_view before) {
    return std::ranges::any_of(std::array{"^", "^{", "\\sqrt{", "sqrt(", "√"},
                               [&](const char* sign) { return before.ends_with(sign); });
  }

  bool is_digit(size_t at) const { return at < text_.size() && text_[at] >= '0' && text_[at] <= '9'; }
  // A minus after a letter or a digit is a hyphen, and a point there ends a sentence.
  bool follows_word(size_t at) const { return at > 0 && std::isalnum(static_cast<unsigned char>(text_[at - 1])) != 0; }

  bool take(std::string_view wanted) {
    const bool found = text_.substr(at_).starts_with(wanted);
    if (found) at_ += wanted.size();
    return found;
  }

  // A comma groups thousands only before exactly three digits.
  std::optional<double> decimal() {
    const bool from_point =
        text_.substr(at_).starts_with('.') && !follows_word(at_) && (at_ == 0 || text_[at_ - 1] != '.');
    if (!is_digit(at_ + (from_point ? 1 : 0))) return std::nullopt;
    std::string digits = "0";
    for (bool point = false; at_ < text_.size(); ++at_) {
      const char letter = text_[at_];
      if (!point && letter == ',' && is_digit(at_ + 1) && is_digit(at_ + 2) && is_digit(at_ + 3) && !is_digit(at_ + 4))
        continue;
      if (!is_digit(at_) && (point || letter != '.' || !is_digit(at_ + 1))) break;
      point |= letter == '.';
      digits += letter;
    }
    digits += exponent();
    double value = NAN;
    std::from_chars(digits.data(), digits.data() + digits.size(), value);
    return value;
  }

  std::string_view exponent() {
    const size_t start = at_;
    if ((take("e") || take("E")) && !take("-")) take("+");
    if (at_ == start || !is_digit(at_)) at_ = start;
    while (at_ > start && is_digit(at_)) ++at_;
    return text_.substr(start, at_ - start);
  }

  // One digit, or anything in braces: NaN unless the braces hold a number.
  double latex_argument() {
    while (take(" ")) {
    }
    if (is_digit(at_)) return text_[at_++] - '0';
    if (!take("{")) return NAN;
    const double sign = take("-") ? -1 : 1;
    const std::optional<double> value = decimal();
    if (value && take("}")) return sign * *value;
    for (int depth = 1; depth > 0 && at_ < text_.size(); ++at_)
      depth += text_[at_] == '{' ? 1 : text_[at_] == '}' ? -1 : 0;
    return NAN;
  }

  std::optional<Ratio> fraction_or_decimal() {
    if (take("\\frac")) return Ratio{latex_argument(), latex_argument()};
    const std::optional<double> over = decimal();
    if (!over) return std::nullopt;
    std::vector<double> parts = {*over};
    while (text_.substr(at_).starts_with('/') && is_digit(at_ + 1) && take("/")) parts.push_back(decimal().value());
    return parts.size() == 2 ? Ratio{parts[0], parts[1]} : Ratio{parts.back()};  // three parts are a date
  }

  std::optional<Ratio> mixed_number() {
    const std::optional<Ratio> whole = fraction_or_decimal();
    if (!whole || whole->under != 1 || whole->over != std::floor(whole->over)) return whole;
    const size_t end = at_;
    take(" ");
    const std::optional<Ratio> part = fraction_or_decimal();
    if (part && part->over >= 1 && part->over < part->under)
      return Ratio{(whole->over * part->under) + part->over, part->under};
    at_ = end;
    return whole;
  }

  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace

std::optional<double> last_number(std::string_view text) { return NumberReader(plain_notation(text)).last(); }

}  // namespace finetune
