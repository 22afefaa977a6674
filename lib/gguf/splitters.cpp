#include "gguf/splitters.h"

#include <fmt/format.h>

namespace finetune {

const std::vector<GgufSplitter>& gguf_splitters() {
  const std::string endings = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto words_with = [&](const std::string& numbers) {
    return endings + R"(|[^\r\n\p{L}\p{N}]?\p{L}+|)" + numbers + R"(| ?[^\s\p{L}\p{N}]+[\r\n]*)" + spaces;
  };
  const auto cased_words_with = [&](const std::string& ending, const std::string& numbers) {
    const std::string upper = R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
    const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
    return fmt::format(R"({0}*{1}+{2}|{0}+{1}*{2}|{3}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{4})", upper, lower, ending,
                       numbers, spaces);
  };
  static const std::vector<GgufSplitter> all = {
      {{"llama-bpe", "llama3", "llama-v3", "lfm2"}, {words_with(R"(\p{N}{1,3})")}, true},
      {{"dbrx", "smaug-bpe"}, {words_with(R"(\p{N}{1,3})")}},
      {{"qwen2", "deepseek-r1-qwen"}, {words_with(R"(\p{N})")}},
      {{"qwen35"}, {endings + R"(|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)" + spaces}},
      {{"tekken", "pixtral"}, {cased_words_with("", R"(\p{N})")}, true},
      {{"gpt-4o"}, {cased_words_with(endings + "?", R"(\p{N}{1,3})")}},
      {{"smollm", "refact", "starcoder"}, {"Digits", "ByteLevel"}},
      {{"gpt-2", "olmo", "mpt", "phi-2"}, {"ByteLevel"}}};
  return all;
}

}  // namespace finetune
