#include "text/tokenizers/normalizer.h"

#include "base/unicode.h"
#include "text/tokenizers/steps.h"

namespace finetune::tokenizers {
namespace {

Normalizer::Step read_step(const Json& step) {
  const auto type = step.at("type").get<std::string>();
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    const unicode::NormalForm form{.composed = type.back() == 'C', .compatible = type[2] == 'K'};
    return [form](std::string_view text) { return unicode::normalize(text, form); };
  }
  if (type == "Prepend") {
    return [prefix = step.at("prepend").get<std::string>()](std::string_view text) {
      return text.empty() ? std::string() : prefix + std::string(text);
    };
  }
  if (type == "Replace") {
    return [pattern = read_pattern(step), content = step.at("content").get<std::string>()](std::string_view text) {
      return pattern.replace(text, content);
    };
  }
  refuse_step("normalizer", step);
}

}  // namespace

Normalizer::Normalizer(const Json& description) {
  for (const Json* step : list_steps(description, "normalizers")) steps_.push_back(read_step(*step));
}

std::string Normalizer::operator()(std::string_view text) const {
  std::string result(text);
  for (const Step& step : steps_) {
    result = step(result);
    check_growth(text.size(), result.size());
  }
  return result;
}

}  // namespace finetune::tokenizers
