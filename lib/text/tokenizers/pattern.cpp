#include "text/tokenizers/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "base/unicode.h"

namespace finetune::tokenizers {
namespace {

// Oniguruma's \s. That of PCRE2 also has U+180E.
constexpr std::string_view kSpaces = R"(\t-\r\x{85}\p{Z})";

[[noreturn]] void refuse(std::string_view construct, std::string_view source) {
  throw InputError("`{}` in the regular expression `{}` is not supported", construct, source);
}

std::string translate_escape(std::string_view escape, bool in_class, std::string_view source) {
  const char letter = escape.back();
  if (letter == 's') return in_class ? std::string(kSpaces) : fmt::format("[{}]", kSpaces);
  if (letter == 'S') return in_class ? R"(\S\x{180e})" : fmt::format("[^{}]", kSpaces);
  const bool same_meaning = std::string_view("dDpPrntfxAz").find(letter) != std::string_view::npos;
  if (std::isalnum(static_cast<unsigned char>(letter)) != 0 && !same_meaning) refuse(escape, source);
  return std::string(escape);
}

// `rest` starts outside a class, and `before` is what has been translated so far.
void check_operator(std::string_view rest, std::string_view before, std::string_view source) {
  constexpr std::array kGroups = {"(?:", "(?i:", "(?i)", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
  const bool known_group = std::ranges::any_of(kGroups, [&](const char* group) { return rest.starts_with(group); });
  if ((rest.starts_with("(?") && !known_group) || rest.starts_with("(*")) refuse(rest.substr(0, 3), source);
  if (rest.starts_with("{,")) refuse("{,n}", source);
  const bool after_count = !before.empty() && std::string_view("0123456789,").find(before.back()) != std::string::npos;
  if (rest.starts_with("}+") && after_count) refuse("{n,m}+", source);
}

std::string translate(std::string_view source) {
  std::string result;
  bool in_class = false;
  for (size_t at = 0; at < source.size(); ++at) {
    const std::string_view rest = source.substr(at);
    if (rest[0] == '\\' && rest.size() > 1) {
      result += translate_escape(rest.substr(0, 2), in_class, source);
      ++at;
      continue;
    }
    if (!in_class) check_operator(rest, result, source);
    if (in_class && (rest[0] == '[' || rest.starts_with("&&"))) refuse(rest.substr(0, 2), source);
    if (rest[0] == '[' || rest[0] == ']') in_class = rest[0] == '[';
    result += rest[0];
  }
  return result;
}

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// One thread's working memory.
struct Matcher {
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data{pcre2_match_data_create(1, nullptr),
                                                                           pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context{pcre2_match_context_create(nullptr),
                                                                                    pcre2_match_context_free};

  // The limits grow with the text, so that only runaway backtracking meets them.
  void allow(size_t bytes) const {
    const auto steps = static_cast<uint32_t>(std::min<size_t>(10'000'000 + 32 * bytes, UINT32_MAX));
    pcre2_set_match_limit(context.get(), steps);
    pcre2_set_depth_limit(context.get(), steps);
  }

  int search(const pcre2_code* code, std::string_view text, size_t from) const {
    const auto run = [&](uint32_t options) {
      return pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                         options | PCRE2_NO_UTF_CHECK, data.get(), context.get());
    };
    const int outcome = run(0);
    return outcome == PCRE2_ERROR_JIT_STACKLIMIT ? run(PCRE2_NO_JIT) : outcome;  // the interpreter uses the heap
  }
};

}  // namespace

Pattern Pattern::literal(std::string text) {
  if (text.empty()) throw InputError("an empty search pattern is not supported");
  Pattern pattern;
  pattern.source_ = std::move(text);
  return pattern;
}

Pattern Pattern::regex(std::string_view source) {
  const std::string translated = translate(source);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
                                   PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr);
  if (code == nullptr) throw InputError("the regular expression `{}` is not valid ({})", source, describe(error));
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // where this fails, the interpreter runs
  Pattern pattern;
  pattern.source_ = source;
  pattern.code_ = {code, pcre2_code_free};
  return pattern;
}

std::vector<Span> Pattern::matches(std::string_view text) const {
  if (text.empty()) return {};
  if (code_) return regex_matches(text);
  std::vector<Span> found;
  for (size_t at = text.find(source_); at != std::string_view::npos; at = text.find(source_, at + source_.size())) {
    found.push_back({at, at + source_.size()});
  }
  return found;
}

std::vector<Span> Pattern::regex_matches(std::string_view text) const {
  thread_local const Matcher matcher;
  matcher.allow(text.size());
  std::vector<Span> found;
  for (size_t from = 0;;) {
    const int outcome = matcher.search(code_.get(), text, from);
    if (outcome == PCRE2_ERROR_NOMATCH) return found;
    if (outcome < 0) {
      throw InputError("The tokenizer's regular expression `{}` failed on this text ({}). Shorten the text.", source_,
                       describe(outcome));
    }
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(matcher.data.get());
    const Span match{bounds[0], bounds[1]};
    const bool empty = match.begin == match.end;
    if (!empty || found.empty() || found.back().end != match.end) found.push_back(match);
    if (match.end == text.size()) return found;
    from = match.end + (empty ? unicode::first(text.substr(match.end)).size : 0);
  }
}

std::string Pattern::replace(std::string_view text, std::string_view replacement) const {
  std::string result;
  size_t done = 0;
  for (const Span& match : matches(text)) {
    result.append(text.substr(done, match.begin - done)).append(replacement);
    done = match.end;
  }
  return result.append(text.substr(done));
}

}  // namespace finetune::tokenizers
