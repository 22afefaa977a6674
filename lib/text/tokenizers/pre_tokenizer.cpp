#include "text/tokenizers/pre_tokenizer.h"

#include "base/error.h"
#include "text/tokenizers/byte_level.h"
#include "text/tokenizers/steps.h"

namespace finetune::tokenizers {
namespace {

constexpr std::string_view kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// What becomes of a delimiter.
enum class Behavior { Removed, Isolated, MergedWithPrevious, MergedWithNext, Contiguous };

Behavior read_behavior(const Json& name) {
  if (name == "Removed") return Behavior::Removed;
  if (name == "Isolated") return Behavior::Isolated;
  if (name == "MergedWithPrevious") return Behavior::MergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::MergedWithNext;
  if (name == "Contiguous") return Behavior::Contiguous;
  throw InputError("the Split behavior {} is not supported", name.dump());
}

struct Split {
  Pattern pattern;
  Behavior behavior;
  bool invert = false;  // the delimiters are what lies between matches

  bool joins(bool after_delimiter, bool delimiter) const {
    if (behavior == Behavior::MergedWithPrevious) return delimiter && !after_delimiter;
    if (behavior == Behavior::MergedWithNext) return after_delimiter && !delimiter;
    return behavior == Behavior::Contiguous && delimiter == after_delimiter;
  }

  void operator()(std::string_view word, bool opens_text, Words& out) const {
    Span held;  // the part that later ones may still join
    bool after_delimiter = false;
    const auto release = [&] {
      const bool removed = behavior == Behavior::Removed && after_delimiter;
      if (!removed) out.add(word.substr(held.begin, held.end - held.begin));
      if (removed && opens_text && held.begin == 0 && held.end > 0) out.opens_text = false;
      held.begin = held.end;
    };
    const auto take = [&](size_t end, bool delimiter) {
      if (!joins(after_delimiter, delimiter)) release();
      held.end = end;
      after_delimiter = delimiter;
    };
    for (const Span& match : pattern.matches(word)) {
      if (match.begin > held.end) take(match.begin, invert);
      take(match.end, !invert);
    }
    if (held.end < word.size()) take(word.size(), invert);
    release();
  }
};

}  // namespace

PreTokenizer::PreTokenizer(const Json& description) {
  for (const Json* step : list_steps(description, "pretokenizers")) {
    const Json& type = step->at("type");
    if (type == "Split") {
      steps_.emplace_back(
          Split{read_pattern(*step), read_behavior(step->at("behavior")), step->value("invert", false)});
    } else if (type == "Digits") {
      const bool apart = step->value("individual_digits", false);
      steps_.emplace_back(Split{Pattern::regex(R"(\p{N})"), apart ? Behavior::Isolated : Behavior::Contiguous});
    } else if (type == "ByteLevel") {
      add_byte_level(*step);
    } else if (type == "Metaspace") {
      add_metaspace(*step);
    } else {
      refuse_step("pre-tokenizer", *step);
    }
  }
}

void PreTokenizer::add_byte_level(const Json& step) {
  byte_level_ = true;
  if (step.value("add_prefix_space", true)) {
    steps_.emplace_back([](std::string_view word, bool /*opens_text*/, Words& out) {
      if (!word.starts_with(' ')) out.text += ' ';
      out.add(word);
    });
  }
  if (step.value("use_regex", true)) steps_.emplace_back(Split{Pattern::regex(kGpt2Words), Behavior::Isolated});
  steps_.emplace_back([](std::string_view word, bool /*opens_text*/, Words& out) {
    append_byte_level(out.text, word);
    out.ends.push_back(out.text.size());
  });
}

void PreTokenizer::add_metaspace(const Json& step) {
  const Metaspace metaspace(step);
  steps_.emplace_back([metaspace, space = Pattern::literal(" ")](std::string_view word, bool opens_text, Words& out) {
    const std::string spelled = space.replace(word, metaspace.replacement);
    const bool prepends = metaspace.prepend == Metaspace::Prepend::Always ||
                          (metaspace.prepend == Metaspace::Prepend::First && opens_text);
    if (prepends && !spelled.starts_with(metaspace.replacement)) out.text += metaspace.replacement;
    out.add(spelled);
  });
  if (step.value("split", true)) {
    steps_.emplace_back(Split{Pattern::literal(metaspace.replacement), Behavior::MergedWithNext});
  }
}

Words PreTokenizer::operator()(std::string_view text, bool opens_text) const {
  Words words{.opens_text = opens_text};
  words.add(text);
  for (const Step& step : steps_) {
    Words next{.opens_text = words.opens_text};
    next.text.reserve(words.text.size());
    for (size_t i = 0; i < words.size(); ++i) step(words[i], i == 0 && words.opens_text, next);
    check_growth(text.size(), next.text.size());
    words = std::move(next);
  }
  return words;
}

}  // namespace finetune::tokenizers
