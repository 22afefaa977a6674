#include "data/identity.h"

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "base/sha256.h"

namespace finetune {
namespace {

// The file has this title, the version and a line break, and then the hashes in little-endian order.
constexpr std::string_view kTitle = "finetune trained rows ";

std::string first_line() { return fmt::format("{}{}\n", kTitle, TrainedRows::kVersion); }

uint64_t hash_of_tokens(const Example& example) { return RowHash().add(bytes_of(example.input_ids)).value(); }

}  // namespace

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

RowHash& RowHash::add(std::string_view bytes) {
  constexpr uint64_t kPrime = 0x100000001B3;
  for (const char byte : bytes) value_ = (value_ ^ static_cast<uint8_t>(byte)) * kPrime;
  value_ = (value_ ^ 0xFF) * kPrime;
  return *this;
}

TrainedRows TrainedRows::parse(std::string_view bytes, const std::string& source) {
  if (bytes.starts_with(kTitle) && !bytes.starts_with(first_line()))
    throw InputError("{}: its format is newer than version {}. Use a newer finetune.", source, kVersion);
  if (!bytes.starts_with(kTitle) || (bytes.size() - first_line().size()) % sizeof(uint64_t) != 0)
    throw InputError("{}: the file is damaged. Restore it, or remove it to have it made again from the data.", source);
  bytes.remove_prefix(first_line().size());
  TrainedRows rows;
  rows.hashes_.resize(bytes.size() / sizeof(uint64_t));
  std::ranges::copy(bytes, reinterpret_cast<char*>(rows.hashes_.data()));
  rows.sort();
  return rows;
}

std::string TrainedRows::serialize() const { return first_line().append(bytes_of<uint64_t>(hashes_)); }

void TrainedRows::add(const Examples& examples, const RowList& rows) {
  for (const int64_t index : examples.members(rows)) {
    hashes_.push_back(hash_of_tokens(examples[index]));
    if (const uint64_t cells = examples.tag(index).row_hash; cells != 0) hashes_.push_back(cells);
  }
  sort();
}

void TrainedRows::add(const TrainedRows& other) {
  hashes_.insert(hashes_.end(), other.hashes_.begin(), other.hashes_.end());
  sort();
}

Examples TrainedRows::others_among(const Examples& examples) const {
  const auto has = [&](int64_t index) {
    return std::ranges::binary_search(hashes_, examples.tag(index).row_hash) ||
           std::ranges::binary_search(hashes_, hash_of_tokens(examples[index]));
  };
  RowList rows = examples.rows();
  const size_t trained =
      std::erase_if(rows, [&](int64_t row) { return has(row) || (examples.is_pair(row) && has(row + 1)); });
  return trained == 0 ? examples : examples.select(rows);
}

void TrainedRows::sort() {
  std::ranges::sort(hashes_);
  hashes_.erase(std::unique(hashes_.begin(), hashes_.end()), hashes_.end());
}

}  // namespace finetune
