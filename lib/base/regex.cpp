#include "base/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/error.h"

namespace finetune {
namespace {

constexpr int kMaxSteps = 100'000;  // texts are module paths, of some 60 characters

}  // namespace

Regex::Regex(std::string source, std::string_view prefix) : source_(std::move(source)) {
  const std::string whole = fmt::format("(*LIMIT_MATCH={}){}(?:{})", kMaxSteps, prefix, source_);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_ = {pcre2_compile(reinterpret_cast<PCRE2_SPTR>(whole.data()), whole.size(), PCRE2_ANCHORED | PCRE2_ENDANCHORED,
                         &error, &offset, nullptr),
           pcre2_code_free};
  if (!code_) throw ConfigError("`{}` is not a regular expression. Correct it.", source_);
}

bool Regex::matches_whole(std::string_view text) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(pcre2_match_data_create(1, nullptr),
                                                                                 pcre2_match_data_free);
  const int outcome =
      pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), 0, 0, data.get(), nullptr);
  if (outcome >= PCRE2_ERROR_NOMATCH) return outcome >= 0;
  throw ConfigError("the regular expression `{}` takes more than {} steps on {}. Remove its nested repetition.",
                    source_, kMaxSteps, text);
}

}  // namespace finetune
