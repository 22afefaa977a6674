#include "text/tokenizers/pipeline.h"

#include <algorithm>
#include <array>

#include "base/regex.h"
#include "base/unicode.h"

namespace finetune::tokenizers {
namespace {

using Tokens = std::vector<std::string>;
using Pattern = std::function<std::vector<Span>(std::string_view)>;  // gives the matches, left to right
using Rewrite = std::function<std::string(std::string_view)>;

constexpr std::string_view kGpt2Words = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// The byte-level alphabet: visible Latin-1 characters stand for themselves, and the other 68 bytes take U+0100 onwards.
constexpr auto kCodeOfByte = [] {
  std::array<char32_t, 256> codes{};
  char32_t spare = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
    codes[byte] = visible ? byte : spare++;
  }
  return codes;
}();

constexpr auto kByteOfCode = [] {
  std::array<int, 256 + 68> bytes{};
  bytes.fill(-1);
  for (int byte = 0; byte < 256; ++byte) bytes[kCodeOfByte[byte]] = byte;
  return bytes;
}();

void append_byte_level(std::string& spelled, std::string_view bytes) {
  for (const char byte : bytes) {
    const char32_t code = kCodeOfByte[static_cast<uint8_t>(byte)];
    if (code >= 0x80) spelled += static_cast<char>(0xC0 | code >> 6);
    spelled += static_cast<char>(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
  }
}

// A token with a character outside the byte-level alphabet stays unchanged.
std::string read_byte_level(const std::string& token) {
  std::string bytes;
  for (const char32_t code : unicode::codes_of(token)) {
    if (code >= kByteOfCode.size() || kByteOfCode[code] < 0) return token;
    bytes += static_cast<char>(kByteOfCode[code]);
  }
  return bytes;
}

// Stops a chain of steps, each of which lengthens the text, from filling memory.
void check_growth(size_t original_bytes, size_t bytes) {
  constexpr size_t kMaxGrowth = 64;
  if (bytes <= kMaxGrowth * (original_bytes + kMaxGrowth)) return;
  throw InputError("The steps of tokenizer.json make a text over {} times longer. Fetch the file again.", kMaxGrowth);
}

Pattern literal_pattern(const std::string& literal) {
  if (literal.empty()) throw InputError("an empty search pattern is not supported");
  return [literal](std::string_view text) {
    std::vector<Span> found;
    for (size_t at = 0; (at = text.find(literal, at)) != std::string_view::npos; at += literal.size())
      found.push_back({at, at + literal.size()});
    return found;
  };
}

Pattern regex_pattern(std::string_view source) {
  return std::bind_front(&Regex::find_all, Regex::for_tokenizer(std::string(source)));
}

Pattern read_pattern(const Json& step) {
  const Json& pattern = step.at("pattern");
  if (pattern.contains("Regex")) return regex_pattern(pattern.at("Regex").get<std::string>());
  return literal_pattern(pattern.at("String").get<std::string>());
}

Rewrite replacing(Pattern pattern, std::string replacement) {
  return [pattern = std::move(pattern), replacement = std::move(replacement)](std::string_view text) {
    std::string result;
    size_t done = 0;
    for (const Span& match : pattern(text)) {
      result.append(Span{done, match.begin}.of(text)).append(replacement);
      done = match.end;
    }
    return result.append(text.substr(done));
  };
}

Rewrite read_replace(const Json& step) { return replacing(read_pattern(step), step.at("content").get<std::string>()); }

// When a Metaspace step puts its replacement for a space in front of a word.
enum class Prepend { Always, First, Never };

Prepend read_prepend(const Json& step) {
  const std::string scheme = step.value("prepend_scheme", "always");
  if (scheme == "never" || !step.value("add_prefix_space", true)) return Prepend::Never;
  if (scheme == "first") return Prepend::First;
  if (scheme == "always") return Prepend::Always;
  throw InputError("the prepend_scheme \"{}\" is not supported", scheme);
}

Rewrite read_normalizer(const Json& step) {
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
  if (type == "Replace") return read_replace(step);
  refuse_step("normalizer", step);
}

// What a Split step does with a delimiter.
enum class Behavior { Removed, Isolated, MergedWithPrevious, MergedWithNext, Contiguous };

Behavior read_behavior(const Json& name) {
  constexpr std::array kNames = {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"};
  const auto* found = std::ranges::find_if(kNames, [&](const char* known) { return name == known; });
  if (found != kNames.end()) return static_cast<Behavior>(found - kNames.begin());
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
    Span held;  // the current word, which the next part may still join
    bool after_delimiter = false;
    const auto release = [&] {
      const bool removed = behavior == Behavior::Removed && after_delimiter;
      if (!removed) out.add(held.of(word));
      if (removed && opens_text && held.begin == 0 && held.end > 0) out.opens_text = false;
      held.begin = held.end;
    };
    const auto take = [&](size_t end, bool delimiter) {
      if (!joins(after_delimiter, delimiter)) release();
      held.end = end;
      after_delimiter = delimiter;
    };
    for (const Span& match : pattern(word)) {
      if (match.begin > held.end) take(match.begin, invert);
      take(match.end, !invert);
    }
    if (held.end < word.size()) take(word.size(), invert);
    release();
  }
};

size_t total_bytes(const Tokens& tokens) {
  size_t bytes = 0;
  for (const std::string& token : tokens) bytes += token.size();
  return bytes;
}

void decode_byte_level(Tokens& tokens) {
  std::string bytes;
  for (const std::string& token : tokens) bytes += read_byte_level(token);
  tokens = {unicode::repaired(bytes)};
}

// A run of bytes that is not UTF-8 as a whole gives one U+FFFD for each byte.
void decode_byte_fallback(Tokens& tokens) {
  Tokens decoded;
  std::string run;
  const auto end_run = [&] {
    if (unicode::valid_bytes(run) < run.size()) {
      decoded.insert(decoded.end(), run.size(), "\uFFFD");
    } else if (!run.empty()) {
      decoded.push_back(run);
    }
    run.clear();
  };
  for (std::string& token : tokens) {
    if (const auto byte = read_fallback_token(token)) {
      run += *byte;
    } else {
      end_run();
      decoded.push_back(std::move(token));
    }
  }
  end_run();
  tokens = std::move(decoded);
}

std::function<void(Tokens&)> read_decoder(const Json& step) {
  const Json& type = step.at("type");
  if (type == "ByteLevel") return decode_byte_level;
  if (type == "ByteFallback") return decode_byte_fallback;
  if (type == "Fuse") return [](Tokens& tokens) { tokens = {join(tokens, "")}; };
  if (type == "Replace")
    return [replace = read_replace(step)](Tokens& tokens) { std::ranges::transform(tokens, tokens.begin(), replace); };
  if (type == "Strip") {
    return [content = step.at("content").get<std::string>(), start = step.at("start").get<uint8_t>(),
            stop = step.at("stop").get<uint8_t>()](Tokens& tokens) {
      for (std::string& token : tokens) {
        for (int i = 0; i < start && token.starts_with(content); ++i) token.erase(0, content.size());
        for (int i = 0; i < stop && token.ends_with(content); ++i) token.resize(token.size() - content.size());
      }
    };
  }
  if (type != "Metaspace") refuse_step("decoder", step);
  const Pattern space = literal_pattern(step.at("replacement").get<std::string>());
  return [in_first = replacing(space, read_prepend(step) == Prepend::Never ? " " : ""),
          in_others = replacing(space, " ")](Tokens& tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = (i == 0 ? in_first : in_others)(tokens[i]);
  };
}

}  // namespace

std::vector<const Json*> list_steps(const Json& stage, const char* key) {
  if (stage.is_null()) return {};
  if (stage.at("type") != "Sequence") return {&stage};
  std::vector<const Json*> steps;
  for (const Json& part : stage.at(key)) std::ranges::copy(list_steps(part, key), std::back_inserter(steps));
  return steps;
}

void refuse_step(std::string_view stage, const Json& step) {
  throw InputError("the {} {} is not supported", stage, step.at("type").dump());
}

std::optional<char> read_fallback_token(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  return spelled_number<uint8_t>(token.substr(3, 2), 16);
}

Pipeline::Pipeline(const Json& file) {
  for (const Json* step : list_steps(member(file, "normalizer"), "normalizers"))
    normalizers_.push_back(read_normalizer(*step));
  for (const Json* step : list_steps(member(file, "pre_tokenizer"), "pretokenizers")) add_pre_tokenizer(*step);
  if (member(file, "decoder").is_null()) decoders_.emplace_back([](Tokens& tokens) { tokens = {join(tokens, " ")}; });
  for (const Json* step : list_steps(member(file, "decoder"), "decoders")) {
    decoders_.push_back(read_decoder(*step));
    decodes_byte_level_ |= step->at("type") == "ByteLevel";
    decodes_fallback_ |= step->at("type") == "ByteFallback";
  }
}

void Pipeline::add_pre_tokenizer(const Json& step) {
  const Json& type = step.at("type");
  if (type == "ByteLevel") return add_byte_level(step);
  if (type == "Metaspace") return add_metaspace(step);
  if (type == "Digits") {
    const Behavior behavior = step.value("individual_digits", false) ? Behavior::Isolated : Behavior::Contiguous;
    pre_tokenizers_.emplace_back(Split{regex_pattern(R"(\p{N})"), behavior});
    return;
  }
  if (type != "Split") refuse_step("pre-tokenizer", step);
  pre_tokenizers_.emplace_back(
      Split{read_pattern(step), read_behavior(step.at("behavior")), step.value("invert", false)});
}

void Pipeline::add_byte_level(const Json& step) {
  encodes_byte_level_ = true;
  if (step.value("add_prefix_space", true)) {
    pre_tokenizers_.emplace_back([](std::string_view word, bool /*opens_text*/, Words& out) {
      if (!word.starts_with(' ')) out.text += ' ';
      out.add(word);
    });
  }
  if (step.value("use_regex", true)) pre_tokenizers_.emplace_back(Split{regex_pattern(kGpt2Words), Behavior::Isolated});
  pre_tokenizers_.emplace_back([](std::string_view word, bool /*opens_text*/, Words& out) {
    append_byte_level(out.text, word);
    out.ends.push_back(out.text.size());
  });
}

void Pipeline::add_metaspace(const Json& step) {
  const auto space = step.at("replacement").get<std::string>();
  pre_tokenizers_.emplace_back([space, spell = replacing(literal_pattern(" "), space), prepend = read_prepend(step)](
                                   std::string_view word, bool opens_text, Words& out) {
    const std::string spelled = spell(word);
    const bool prepends = prepend == Prepend::Always || (prepend == Prepend::First && opens_text);
    if (prepends && !spelled.starts_with(space)) out.text += space;
    out.add(spelled);
  });
  if (step.value("split", true)) pre_tokenizers_.emplace_back(Split{literal_pattern(space), Behavior::MergedWithNext});
}

std::string Pipeline::normalize(std::string_view text) const {
  std::string result(text);
  for (const auto& step : normalizers_) {
    result = step(result);
    check_growth(text.size(), result.size());
  }
  return result;
}

Words Pipeline::pre_tokenize(std::string_view text, bool opens_text) const {
  Words words{.opens_text = opens_text};
  words.add(text);
  for (const auto& step : pre_tokenizers_) {
    Words next{.opens_text = words.opens_text};
    next.text.reserve(words.text.size());
    for (size_t i = 0; i < words.size(); ++i) step(words[i], i == 0 && words.opens_text, next);
    check_growth(text.size(), next.text.size());
    words = std::move(next);
  }
  return words;
}

std::string Pipeline::decode(Tokens tokens) const {
  const size_t original_bytes = total_bytes(tokens);
  for (const auto& step : decoders_) {
    step(tokens);
    check_growth(original_bytes, total_bytes(tokens));
  }
  return join(tokens, "");
}

TokenBytes Pipeline::token_bytes(const std::string& token) const {
  if (token.empty()) return {};
  if (decodes_byte_level_) return {read_byte_level(token)};
  if (const auto byte = read_fallback_token(token); byte && decodes_fallback_) return {std::string(1, *byte), true};
  return {decode({"a", token}).erase(0, decode({"a"}).size())};  // a text's first token may lose its space
}

}  // namespace finetune::tokenizers
