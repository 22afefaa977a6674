#pragma once

#include "base/files.h"
#include "data/examples.h"

namespace finetune {

// 64-bit FNV-1a of some texts, each followed by the byte 0xFF. Runs store these, so it must never change.
class RowHash {
 public:
  RowHash& add(std::string_view bytes);
  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0xCBF29CE484222325;
};

// The rows that an adapter has been trained on, in this run and those that it continues. A row is known by its cells,
// which outlast a change of template or length, and by its tokens, which outlast a change of columns or layout.
class TrainedRows {
 public:
  static constexpr int kVersion = 1;

  // From what serialize() gave. Anything else is an InputError that names `source`.
  static TrainedRows parse(std::string_view bytes, const std::string& source);
  std::string serialize() const;

  void add(const Examples& examples, const RowList& rows);
  void add(const TrainedRows& other);
  // Those that it does not have. A pair goes if either answer was trained on after its prompt.
  Examples others_among(const Examples& examples) const;

 private:
  void sort();

  std::vector<uint64_t> hashes_;  // ascending
};

}  // namespace finetune
