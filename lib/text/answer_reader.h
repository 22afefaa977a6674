#pragma once

#include <string>

#include "text/tokenizer.h"

namespace finetune {

// Rewrites an answer, as its tokens come, in the form that most models write: reasoning between <think> tags, then
// plain text, and each call as JSON between <tool_call> tags. This class leaves an answer as it is.
class AnswerReader {
 public:
  virtual ~AnswerReader() = default;

  // Both return the tokens that are now known.
  virtual std::vector<int32_t> add(int32_t token) { return {token}; }
  virtual std::vector<int32_t> finish() { return {}; }
};

// Nothing unless the marker is one token.
inline std::optional<int32_t> marker_id(std::string_view marker, const Tokenizer& tokenizer) {
  const std::vector<int32_t> ids = tokenizer.encode(marker, Tokenizer::Specials::Omit);
  return ids.size() == 1 ? std::optional(ids[0]) : std::nullopt;
}

}  // namespace finetune
