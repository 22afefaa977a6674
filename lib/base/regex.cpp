#include "base/regex.h"

#include <oniguruma.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/unicode.h"

namespace finetune {
namespace {

constexpr size_t kMaxWholeSteps = 100'000;  // these texts are short, such as module paths
constexpr size_t kMaxSearchSteps = 10'000'000;

const OnigUChar* onig_bytes(std::string_view text) { return reinterpret_cast<const OnigUChar*>(text.data()); }

std::string onig_message(int error, OnigErrorInfo details = {}) {
  std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> message{};
  return {message.begin(), message.begin() + onig_error_code_to_str(message.data(), error, &details)};
}

// Perl's syntax, with Python's groups in place of Perl's own. Oniguruma's Python syntax would misread `a++`.
OnigSyntaxType python_syntax() {
  OnigSyntaxType syntax = *ONIG_SYNTAX_PERL;
  syntax.op2 |= ONIG_SYN_OP2_QMARK_CAPITAL_P_NAME | ONIG_SYN_OP2_QMARK_LT_NAMED_GROUP | ONIG_SYN_OP2_ESC_U_HEX4;
  syntax.op2 &= ~(ONIG_SYN_OP2_QMARK_TILDE_ABSENT_GROUP | ONIG_SYN_OP2_QMARK_BRACE_CALLOUT_CONTENTS |
                  ONIG_SYN_OP2_ASTERISK_CALLOUT_NAME);
  syntax.behavior |= ONIG_SYN_DIFFERENT_LEN_ALT_LOOK_BEHIND;
  return syntax;
}

// In Oniguruma's form: the number of ranges, and then the first and last character of each.
std::vector<OnigCodePoint> python_word_ranges() {
  std::vector<OnigCodePoint> ranges = {0};
  for (char32_t code = 1; code <= 0x110000; ++code) {
    const bool inside = ranges.size() % 2 == 0;
    if (unicode::is_python_word(code) != inside) ranges.push_back(inside ? code - 1 : code);
  }
  ranges[0] = ranges.size() / 2;
  return ranges;
}

// UTF-8, with Python's characters for \w and \b. Oniguruma's include combining marks, and leave out numbers such as ².
OnigEncodingType python_encoding() {
  OnigEncodingType encoding = OnigEncodingUTF8;
  encoding.is_code_ctype = [](OnigCodePoint code, OnigCtype type) {
    if (type != ONIGENC_CTYPE_WORD) return OnigEncodingUTF8.is_code_ctype(code, type);
    return unicode::is_python_word(code) ? 1 : 0;
  };
  encoding.get_ctype_code_range = [](OnigCtype type, OnigCodePoint* single_bytes, const OnigCodePoint** ranges) {
    const int status = OnigEncodingUTF8.get_ctype_code_range(type, single_bytes, ranges);
    if (type != ONIGENC_CTYPE_WORD) return status;
    static const std::vector<OnigCodePoint> words = python_word_ranges();
    *ranges = words.data();
    return status;
  };
  return encoding;
}

// Respells Python's escapes for character codes, which Oniguruma would read as bytes. Refuses what Python, PCRE and
// Oniguruma do not read alike, because Oniguruma would accept most of it and match other texts.
std::string respell_pattern(std::string_view given, bool whole) {
  static const Regex kParts = Regex::for_tokenizer(
      R"(\\(?:x\h{2}|U\h{8}|[0-3][0-7]{2}|u\h{4}|[xpP]\{[^}]*\}|(?m:.))|\{,\d+\}|\[([:.=])\^?\w+\1\])");
  static const Regex kCode = Regex::for_tokenizer(R"(\A\\(?:x\h{2}|U\h{8}|[0-3][0-7]{2}))");
  static const Regex kAgreed =
      Regex::for_tokenizer(R"(\A\\(?:[^a-zA-Z]|[AbBdDsSwWzaefnrtK]|u\h{4}|x\{\h{1,6}\}|[pP]\{[CLMNPSZ][a-z]?\}))");
  static const Regex kCaseClash = Regex::for_tokenizer(R"(\A(?=(?m:.)*\(\?[msx]*i)(?m:.)*\\[pP]\{L[lut]\})");
  constexpr std::array<std::array<std::string_view, 2>, 6> kAdvice = {{
      {"\\Z", R"(Write `\z` for the very end of the text, or `$` to allow a final line break.)"},
      {"\\v", R"(Write `\x0b` for a vertical tab, or `\s` for any white space.)"},
      {"\\h", R"(Write `[ \t]` for a space or a tab.)"},
      {"{", "Write `{0,n}` for up to n repeats."},
      {"[", "List the characters, as in `[a-zA-Z]`."},
      {"", R"(Use the syntax of Python's `re`, or a Unicode category in braces, such as `\p{L}`.)"},
  }};
  const std::string source = unicode::repaired(given);
  if (kCaseClash.is_found_in(source))
    throw ConfigError(R"(`{}` ignores case, but also names a case. Write `\p{{L}}` for any letter.)", source);

  std::string result;
  size_t done = 0;
  for (const Span& place : kParts.find_all(source)) {
    const std::string part(place.of(source));
    if (kCode.is_found_in(part)) {
      const bool hex = part[1] == 'x' || part[1] == 'U';
      const auto code = std::stoul(part.substr(hex ? 2 : 1), nullptr, hex ? 16 : 8);
      result += fmt::format("{}\\x{{{:x}}}", Span{done, place.begin}.of(source), code);
      done = place.end;
    } else if (!kAgreed.is_found_in(part) && !(whole && part == "\\Z")) {  // a module's path has no line break
      const auto* advice = std::ranges::find_if(kAdvice, [&](const auto& row) { return part.starts_with(row[0]); });
      throw ConfigError("`{}` has `{}`, whose meaning differs between regular expression engines. {}", source, part,
                        (*advice)[1]);
    }
  }
  return result + source.substr(done);
}

// Searches one text.
class Searcher {
 public:
  // The limit grows with the text, so that only runaway backtracking reaches the limit.
  Searcher(OnigRegex code, std::string_view text, size_t base_steps)
      : code_(code), text_(text), steps_(std::min<size_t>(base_steps + 32 * text.size(), UINT32_MAX)) {
    if (!limits_ || !region_) throw std::bad_alloc();
    onig_set_retry_limit_in_match_of_match_param(limits_.get(), steps_);
    onig_set_match_stack_limit_size_of_match_param(limits_.get(), steps_);
  }

  // The offset of the first match at or after `from`, or else ONIG_MISMATCH or an error code, which are negative.
  int search(size_t from) const {
    const OnigUChar* begin = onig_bytes(text_);
    const OnigUChar* end = begin + text_.size();
    return onig_search_with_param(code_, begin, end, begin + from, end, region_.get(), ONIG_OPTION_NONE, limits_.get());
  }
  Span match() const { return {static_cast<size_t>(region_->beg[0]), static_cast<size_t>(region_->end[0])}; }
  unsigned max_steps() const { return steps_; }

 private:
  OnigRegex code_;
  std::string_view text_;
  unsigned steps_;
  std::unique_ptr<OnigMatchParam, void (*)(OnigMatchParam*)> limits_{onig_new_match_param(), onig_free_match_param};
  std::unique_ptr<OnigRegion, void (*)(OnigRegion*)> region_{onig_region_new(),
                                                             [](OnigRegion* region) { onig_region_free(region, 1); }};
};

}  // namespace

Regex::Regex(Use use, std::string source, std::string_view compiled)
    : source_(std::move(source)), max_steps_(use == Use::Whole ? kMaxWholeSteps : kMaxSearchSteps) {
  static OnigEncoding utf8 = ONIG_ENCODING_UTF8;
  [[maybe_unused]] static const int initialised = onig_initialize(&utf8, 1);
  static OnigSyntaxType syntax = python_syntax();
  static OnigEncodingType encoding = python_encoding();
  constexpr OnigOptionType kAscii = ONIG_OPTION_POSIX_IS_ASCII | ONIG_OPTION_IGNORECASE_IS_ASCII;
  const OnigOptionType options = use == Use::Whole ? kAscii : ONIG_OPTION_NONE;
  // With no case_fold_flag, one character never matches several: (?i)ss does not match ß, as in Python.
  OnigCompileInfo python{5, &encoding, &encoding, &syntax, options, /*case_fold_flag=*/0};
  OnigCompileInfo own{5, utf8, utf8, ONIG_SYNTAX_ONIGURUMA, options, ONIGENC_CASE_FOLD_DEFAULT};
  OnigRegex code = nullptr;
  OnigErrorInfo details{};
  const int error = onig_new_deluxe(&code, onig_bytes(compiled), onig_bytes(compiled) + compiled.size(),
                                    use == Use::Tokenizer ? &own : &python, &details);
  code_ = {code, onig_free};
  if (error == ONIG_NORMAL) return;
  const std::string cause = onig_message(error, details);
  if (use == Use::Tokenizer) throw InputError("the regular expression `{}` is not valid ({})", source_, cause);
  throw ConfigError("`{}` is not a regular expression ({}). Correct it.", source_, cause);
}

Regex::Regex(const std::string& source, std::string_view prefix)
    : Regex(Use::Whole, source, respell_pattern(source, /*whole=*/true)) {  // alone first, which refuses `a)|(b`
  *this = {Use::Whole, source, fmt::format(R"(\A{}(?:{})\z)", prefix, respell_pattern(source, /*whole=*/true))};
}

Regex Regex::for_searching(const std::string& source) {
  return {Use::Search, source, respell_pattern(source, /*whole=*/false)};
}
Regex Regex::for_tokenizer(const std::string& source) { return {Use::Tokenizer, source, source}; }

bool Regex::matches(std::string_view text) const {
  const std::string valid = unicode::repaired(text);  // Oniguruma may read past the end of broken UTF-8
  const Searcher searcher(code_.get(), valid, max_steps_);
  if (const int outcome = searcher.search(0); outcome >= ONIG_MISMATCH) return outcome >= 0;
  throw ConfigError("the regular expression `{}` takes more than {} steps on {}. Remove its nested repetition.",
                    source_, searcher.max_steps(), utf8_prefix(text, 200));
}

std::vector<Span> Regex::find_all(std::string_view text) const {
  if (text.empty()) return {};
  if (text.size() > INT32_MAX) throw InputError("A text of over 2 GiB cannot be tokenised. Split the text.");
  const Searcher searcher(code_.get(), text, max_steps_);
  std::vector<Span> found;
  for (size_t from = 0;;) {
    const int outcome = searcher.search(from);
    if (outcome == ONIG_MISMATCH) return found;
    if (outcome < 0) {
      throw InputError("The tokenizer's regular expression `{}` failed on this text ({}). Shorten the text.", source_,
                       onig_message(outcome));
    }
    Span match = searcher.match();
    match.begin = std::max(match.begin, from);  // `\K` in a look-behind could otherwise stall the loop
    const bool empty = match.begin == match.end;
    // As in the tokenizers library, an empty match directly after another match does not count.
    if (!empty || found.empty() || found.back().end != match.end) found.push_back(match);
    if (match.end == text.size()) return found;
    from = match.end + (empty ? unicode::first(text.substr(match.end)).size : 0);
  }
}

}  // namespace finetune
