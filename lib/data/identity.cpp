#include "data/identity.h"

#include <chrono>

#include "base/sha256.h"

namespace finetune {

DataIdentity identify(const Splits& splits) {
  return {sha256(splits.training.fingerprint() + splits.validation.fingerprint() + splits.test.fingerprint()),
          splits.provenance.rows, splits.provenance.recipe};
}

std::optional<std::string> find_change(const DataIdentity& before, std::time_t started, const Splits& splits) {
  if (before.tokens.empty()) return std::nullopt;
  if (before.rows == splits.provenance.rows && before.recipe == splits.provenance.recipe) return std::nullopt;
  if (before.tokens == identify(splits).tokens) return std::nullopt;
  if (before.rows == splits.provenance.rows) return "the tokenizer or the chat template has changed";
  // With no hash of the rows, only the files' times can tell.
  const auto modified = std::chrono::floor<std::chrono::seconds>(std::chrono::file_clock::to_sys(splits.modified));
  if (before.rows.empty() && modified.time_since_epoch().count() <= started) return std::nullopt;
  return "the data has changed";
}

}  // namespace finetune
