#include "serve/detokeniser.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/unicode.h"

namespace finetune {

void Detokeniser::add(int32_t token) {
  const TokenBytes own = tokenizer_->token_bytes(token);
  if (own.bytes.empty()) return;
  waiting_.push_back(token);
  bytes_ += own.bytes;
  in_fallback_ = own.is_fallback;
}

// A character's first byte has as many leading ones as the character has bytes.
bool Detokeniser::ends_whole() const {
  constexpr int64_t kLongestUnfinished = 3;
  for (int64_t count = 1; count <= std::min(kLongestUnfinished, std::ssize(bytes_)); ++count) {
    const char byte = bytes_[bytes_.size() - count];
    if (starts_character(byte)) return std::countl_one(static_cast<uint8_t>(byte)) <= count;
  }
  return true;
}

std::string Detokeniser::take() {
  if (waiting_.empty()) return {};
  const auto decode = [&](const std::vector<int32_t>& ids) {
    return unicode::repaired(tokenizer_->decode(ids, /*skip_special=*/false));
  };
  const std::string start = decode(before_);
  before_.insert(before_.end(), waiting_.begin(), waiting_.end());
  const std::string both = decode(before_);
  before_ = std::exchange(waiting_, {});
  bytes_.clear();
  return both.starts_with(start) ? both.substr(start.size()) : decode(before_);  // a broken byte may spoil earlier ones
}

}  // namespace finetune
