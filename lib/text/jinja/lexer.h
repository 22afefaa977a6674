#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace finetune::jinja {

struct Token {
  // "{{", "}}", "{%" and "%}" are symbols.
  enum class Kind { Text, Name, Symbol, String, Integer, Float, End };

  Kind kind;
  std::string text;  // a string's without its quotes and escapes
  int line;
};

// With trim_blocks and lstrip_blocks, as Transformers sets them. `line` follows the work, for an error's message.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace finetune::jinja
