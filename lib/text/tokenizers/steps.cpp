#include "text/tokenizers/steps.h"

#include "base/error.h"
#include "base/unicode.h"

namespace finetune::tokenizers {
namespace {

Normalizer::Step read_normalizer_step(const Json& step) {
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

const Json& member(const Json& object, const char* key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

std::vector<const Json*> list_steps(const Json& description, const char* key) {
  if (description.is_null()) return {};
  if (description.at("type") != "Sequence") return {&description};
  std::vector<const Json*> steps;
  for (const Json& part : description.at(key)) std::ranges::copy(list_steps(part, key), std::back_inserter(steps));
  return steps;
}

void refuse_step(std::string_view stage, const Json& step) {
  throw InputError("the {} {} is not supported", stage, step.at("type").dump());
}

Pattern read_pattern(const Json& step) {
  const Json& pattern = step.at("pattern");
  if (pattern.contains("Regex")) return Pattern::regex(pattern.at("Regex").get<std::string>());
  return Pattern::literal(pattern.at("String").get<std::string>());
}

void check_growth(size_t original_bytes, size_t bytes) {
  constexpr size_t kMaxGrowth = 64;
  if (bytes <= kMaxGrowth * (original_bytes + kMaxGrowth)) return;
  throw InputError("The steps of tokenizer.json make a text over {} times longer. Fetch the file again.", kMaxGrowth);
}

Metaspace::Metaspace(const Json& step) : replacement(step.at("replacement").get<std::string>()) {
  const std::string scheme = step.value("prepend_scheme", "always");
  if (scheme == "never" || !step.value("add_prefix_space", true)) {
    prepend = Prepend::Never;
  } else if (scheme == "first") {
    prepend = Prepend::First;
  } else if (scheme != "always") {
    throw InputError("the prepend_scheme \"{}\" is not supported", scheme);
  }
}

Normalizer::Normalizer(const Json& description) {
  for (const Json* step : list_steps(description, "normalizers")) steps_.push_back(read_normalizer_step(*step));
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
