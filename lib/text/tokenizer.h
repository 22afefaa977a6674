#pragma once

#include <memory>
#include <span>

#include "base/files.h"
#include "base/strings.h"

namespace finetune {

// The bytes of a token in the middle of a text, which may be part of a character.
struct TokenBytes {
  std::string bytes;
  bool is_fallback = false;  // a token such as <0x0A>. Consecutive fallback tokens are decoded together
};

// Safe to use from many threads at once. Text that is not UTF-8 is an InputError.
class Tokenizer {
 public:
  // Which special tokens to put around a text: all, only the leading tokens such as BOS, or none.
  enum class Specials { Add, AddBefore, Omit };

  virtual ~Tokenizer() = default;

  virtual std::vector<int32_t> encode(std::string_view text, Specials specials) const = 0;
  // As encode with Specials::Omit. Converts each span of bytes (whole characters) to the tokens that overlap it.
  virtual std::vector<int32_t> encode_spans(std::string_view text, std::span<Span> spans) const = 0;
  // The text of the ids, which may end inside a character. Ids that the tokenizer lacks are skipped.
  virtual std::string decode(std::span<const int32_t> ids, bool skip_special) const = 0;
  // No bytes for an id that the tokenizer lacks.
  virtual TokenBytes token_bytes(int32_t id) const = 0;
  // Whether the token is a marker, such as BOS, rather than text.
  virtual bool is_special(int32_t id) const = 0;
  // The token that ends a learned answer.
  virtual std::optional<int32_t> eos_id() const = 0;
  // A hash of everything that affects the ids.
  virtual std::string fingerprint() const = 0;
};

// From a model folder's tokenizer.json, else its tokenizer.model.
std::unique_ptr<Tokenizer> load_tokenizer(const fs::path& folder);

}  // namespace finetune
