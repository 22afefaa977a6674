#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace finetune {

struct Span {
  size_t begin = 0;
  size_t end = 0;
};

// What a token stands for in the middle of a text. It may be part of a character.
struct TokenBytes {
  std::string bytes;
  bool is_fallback = false;  // a token such as <0x0A>. Those in a row are decoded together
};

// Safe to use from many threads at once. Text that is not UTF-8 is an InputError.
class Tokenizer {
 public:
  // Those that the tokenizer puts around a text: all, only those before it, such as BOS, or none.
  enum class Specials { Add, AddBefore, Omit };

  virtual ~Tokenizer() = default;

  virtual std::vector<int32_t> encode(std::string_view text, Specials specials) const = 0;
  // As encode with Specials::Omit. Each span of whole characters, in bytes, becomes that of the tokens that overlap it.
  virtual std::vector<int32_t> encode_spans(std::string_view text, std::span<Span> spans) const = 0;
  // The text of the ids, which may end inside a character. Ids that the tokenizer lacks are skipped.
  virtual std::string decode(std::span<const int32_t> ids, bool skip_special) const = 0;
  // No bytes for an id that the tokenizer lacks.
  virtual TokenBytes token_bytes(int32_t id) const = 0;
  // Whether the token is a marker, such as BOS, rather than text.
  virtual bool is_special(int32_t id) const = 0;
  // The token that ends a learned answer.
  virtual std::optional<int32_t> eos_id() const = 0;
  // A hash of all that shapes the ids.
  virtual std::string fingerprint() const = 0;
};

// From a model folder's tokenizer.json, else its tokenizer.model.
std::unique_ptr<Tokenizer> load_tokenizer(const fs::path& folder);

}  // namespace finetune
