#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/tokenizer.h"

namespace finetune::tokenizers {

// Turns tokens, as the vocabulary spells them, back into text.
class Decoder {
 public:
  using Tokens = std::vector<std::string>;
  using Step = std::function<void(Tokens&)>;

  explicit Decoder(const Json& description);
  std::string operator()(Tokens tokens) const;
  TokenBytes token_bytes(const std::string& token) const;

 private:
  std::vector<Step> steps_;
  bool byte_level_ = false;
  bool byte_fallback_ = false;
};

}  // namespace finetune::tokenizers
