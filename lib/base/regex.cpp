#include "base/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/error.h"
#include "base/strings.h"

namespace finetune {
namespace {

constexpr int kMaxSteps = 100'000;  // texts are module paths, of some 60 characters
constexpr int kMaxSearchSteps = 10'000'000;

}  // namespace

Regex::Regex(std::string source, const std::string& whole, uint32_t options, int steps)
    : steps_(steps), source_(std::move(source)) {
  const std::string limited = fmt::format("(*LIMIT_MATCH={}){}", steps, whole);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_ = {
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(limited.data()), limited.size(), options, &error, &offset, nullptr),
      pcre2_code_free};
  if (!code_) throw ConfigError("`{}` is not a regular expression. Correct it.", source_);
}

Regex::Regex(const std::string& source, std::string_view prefix)
    : Regex(source, fmt::format("{}(?:{})", prefix, source), PCRE2_ANCHORED | PCRE2_ENDANCHORED, kMaxSteps) {}

Regex Regex::for_searching(const std::string& source) {
  return {source, source, PCRE2_UTF | PCRE2_UCP, kMaxSearchSteps};
}

bool Regex::matches(std::string_view text) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(pcre2_match_data_create(1, nullptr),
                                                                                 pcre2_match_data_free);
  const int outcome =
      pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0, 0, data.get(), nullptr);
  if (outcome >= PCRE2_ERROR_NOMATCH) return outcome >= 0;
  throw ConfigError("the regular expression `{}` takes more than {} steps on {}. Remove its nested repetition.",
                    source_, steps_, utf8_prefix(text, 200));
}

}  // namespace finetune
