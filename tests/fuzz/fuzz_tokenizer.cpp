// A tokenizer.json, a line break, and a text to encode, to find tokens in and to decode.

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "text/tokenizers/segmenting_tokenizer.h"

using namespace finetune;

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const tokenizers::Settings settings("no settings");
  const std::string_view input(data, size);
  const size_t end = std::min(input.find('\n'), size);
  const std::string_view text = input.substr(end);
  try {
    const auto tokenizer = read_tokenizer_json(input.substr(0, end), "tokenizer.json", settings);
    const std::vector<int32_t> ids = tokenizer->encode(text, Tokenizer::Specials::Omit);

    Span span{utf8_prefix(text, text.size() / 3).size(), utf8_prefix(text, text.size() / 2).size()};
    ensure(tokenizer->encode_spans(text, {&span, 1}) == ids, "cached words give the same ids");
    ensure(span.begin <= span.end && span.end <= ids.size(), "a span is within the ids");

    const std::string decoded = tokenizer->decode(tokenizer->encode(text, Tokenizer::Specials::Add), false);
    ensure(unicode::valid_bytes(decoded) == decoded.size(), "decoded text is UTF-8");
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
