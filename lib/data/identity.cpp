#include "data/identity.h"

#include "base/sha256.h"
#include "base/strings.h"

namespace finetune {

DataIdentity identify(const Splits& splits) {
  return {sha256(splits.training.fingerprint() + splits.validation.fingerprint() + splits.test.fingerprint()),
          splits.provenance.rows, splits.provenance.recipe};
}

std::optional<DataChange> find_change(const DataIdentity& before, const DataIdentity& now,
                                      const Corrections& corrections) {
  if (before.tokens.empty() || before.tokens == now.tokens) return std::nullopt;
  if (before.rows.empty() && !corrections.empty()) {
    return DataChange{true, "this release makes other tokens of the rows (" +
                                join({corrections.begin(), corrections.end()}, "; ") +
                                "), and cannot tell whether the data has changed too"};
  }
  if (before.rows != now.rows) return DataChange{false, "the data has changed"};
  if (before.recipe != now.recipe) return DataChange{false, "the tokenizer or the chat template has changed"};
  return DataChange{true, "the same rows now give other tokens or splits"};
}

}  // namespace finetune
