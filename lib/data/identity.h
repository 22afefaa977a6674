#pragma once

#include "data/dataset.h"

// How a run recognises its data later: as a whole, and row by row.
namespace finetune {

// Hashes of a run's data. A stored run may have only `tokens`.
struct DataIdentity {
  std::string tokens;
  std::string rows;
  std::string recipe;
};

DataIdentity identify(const Splits& splits);

// What has changed since a run began at `started`, such as "the data has changed". No value if the files are the same,
// even if a later release makes other tokens of them.
std::optional<std::string> find_change(const DataIdentity& before, std::time_t started, const Splits& splits);

// 64-bit FNV-1a of some texts, each followed by the byte 0xFF. Runs store these hashes, so the function is fixed.
class RowHash {
 public:
  RowHash& add(std::string_view bytes);
  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0xCBF29CE484222325;
};

// The rows that an adapter has been trained on, in this run and the runs before. A row has two hashes. The hash of the
// cells survives a change of template or length, and the hash of the tokens survives a change of columns or layout.
class TrainedRows {
 public:
  static constexpr int kVersion = 1;

  // Reads the result of serialize(). Anything else is an InputError that names `source`.
  static TrainedRows parse(std::string_view bytes, const std::string& source);
  std::string serialize() const;

  void add(const Examples& examples, const RowList& rows);
  void add(const TrainedRows& other);
  // The rows that have not been trained on. A pair is removed if either answer was trained on after its prompt.
  Examples others_among(const Examples& examples) const;

 private:
  void sort();

  std::vector<uint64_t> hashes_;  // ascending
};

}  // namespace finetune
