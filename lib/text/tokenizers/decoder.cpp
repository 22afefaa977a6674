#include "text/tokenizers/decoder.h"

#include "base/strings.h"
#include "base/unicode.h"
#include "text/tokenizers/byte_level.h"
#include "text/tokenizers/steps.h"

namespace finetune::tokenizers {
namespace {

using Tokens = Decoder::Tokens;

size_t total_bytes(const Tokens& tokens) {
  size_t bytes = 0;
  for (const std::string& token : tokens) bytes += token.size();
  return bytes;
}

void decode_byte_level(Tokens& tokens) {
  std::string bytes;
  for (const std::string& token : tokens) bytes += read_byte_level(token).value_or(token);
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

Decoder::Step read_strip(const Json& step) {
  return [content = step.at("content").get<std::string>(), start = step.at("start").get<uint8_t>(),
          stop = step.at("stop").get<uint8_t>()](Tokens& tokens) {
    for (std::string& token : tokens) {
      for (int i = 0; i < start && token.starts_with(content); ++i) token.erase(0, content.size());
      for (int i = 0; i < stop && token.ends_with(content); ++i) token.resize(token.size() - content.size());
    }
  };
}

Decoder::Step read_metaspace(const Json& step) {
  const Metaspace metaspace(step);
  return [pattern = Pattern::literal(metaspace.replacement),
          prepended = metaspace.prepend != Metaspace::Prepend::Never](Tokens& tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = pattern.replace(tokens[i], i == 0 && prepended ? "" : " ");
  };
}

Decoder::Step read_step(const Json& step) {
  const Json& type = step.at("type");
  if (type == "ByteLevel") return decode_byte_level;
  if (type == "ByteFallback") return decode_byte_fallback;
  if (type == "Fuse") return [](Tokens& tokens) { tokens = {join(tokens, "")}; };
  if (type == "Strip") return read_strip(step);
  if (type == "Metaspace") return read_metaspace(step);
  if (type == "Replace") {
    return [pattern = read_pattern(step), content = step.at("content").get<std::string>()](Tokens& tokens) {
      for (std::string& token : tokens) token = pattern.replace(token, content);
    };
  }
  refuse_step("decoder", step);
}

}  // namespace

Decoder::Decoder(const Json& description) {
  if (description.is_null()) steps_.emplace_back([](Tokens& tokens) { tokens = {join(tokens, " ")}; });
  for (const Json* step : list_steps(description, "decoders")) {
    steps_.push_back(read_step(*step));
    byte_level_ |= step->at("type") == "ByteLevel";
    byte_fallback_ |= step->at("type") == "ByteFallback";
  }
}

TokenBytes Decoder::token_bytes(const std::string& token) const {
  if (token.empty()) return {};
  if (byte_level_) return {read_byte_level(token).value_or(token)};
  if (const auto byte = read_fallback_token(token); byte && byte_fallback_) return {std::string(1, *byte), true};
  return {(*this)({"a", token}).erase(0, (*this)({"a"}).size())};  // a text's first token may lose its space
}

std::string Decoder::operator()(Tokens tokens) const {
  const size_t original_bytes = total_bytes(tokens);
  for (const Step& step : steps_) {
    step(tokens);
    check_growth(original_bytes, total_bytes(tokens));
  }
  return join(tokens, "");
}

}  // namespace finetune::tokenizers
