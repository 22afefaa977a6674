#include "data/encode/markers.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "text/tokenizer.h"

namespace finetune {

Markers::Markers(const Recipe& recipe)
    : tokenizer_(recipe.tokenizer()), opening_(tokenizer_.encode("", Tokenizer::Specials::AddBefore)) {
  const std::optional<int32_t> eos = tokenizer_.eos_id();
  if (!eos) {
    throw InputError(
        "{}: the tokenizer names no end-of-sequence token, so the model could not learn to stop. "
        "Set eos_token in tokenizer_config.json.",
        recipe.model().folder.string());
  }
  eos_ = *eos;
}

Encoded Markers::opened(std::span<const int32_t> ids) const {
  std::span<const int32_t> rest = ids;
  while (has_opening() && rest.size() >= opening_.size() && std::ranges::equal(rest.first(opening_.size()), opening_)) {
    rest = rest.subspan(opening_.size());
  }
  Encoded result{opening_};
  result.input_ids.insert(result.input_ids.end(), rest.begin(), rest.end());
  return result;
}

void Markers::remove_final_eos(Encoded& text) const {
  Ids& ids = text.input_ids;
  for (size_t end = ids.size(); end > 0; --end) {
    if (ids[end - 1] == eos_) {
      ids.resize(end - 1);
    } else if (!trim(tokenizer_.decode({&ids[end - 1], 1}, false)).empty()) {
      break;
    }
  }
}

}  // namespace finetune
