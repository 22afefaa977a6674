#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/json.h"
#include "text/tokenizers/word_cache.h"

namespace finetune::tokenizers {

// Byte-pair encoding: a word starts as its characters, and the best-ranked merge applies until none does.
class Bpe {
 public:
  explicit Bpe(const Json& model);

  void encode(std::string_view word, std::vector<int32_t>& ids) const;

  size_t size() const { return ids_.size(); }
  std::optional<int32_t> id_of(std::string_view token) const;
  // Empty if there is no such token.
  std::string_view token(int32_t id) const;

 private:
  struct Merge {
    uint32_t rank;
    int32_t id;
  };

  void read_vocabulary(const Json& vocabulary);
  void read_merges(const Json& merges);
  int32_t required_id(std::string_view token) const;
  const Merge* find_merge(int32_t left, int32_t right) const;

  size_t independent_prefix(std::string_view word) const;
  std::vector<int32_t> spell(std::string_view word) const;
  std::vector<int32_t> merge(std::vector<int32_t> symbols) const;

  std::vector<std::string> tokens_;
  std::unordered_map<std::string_view, int32_t> ids_;  // its keys point into tokens_
  std::unordered_map<uint64_t, Merge> merges_;
  std::array<std::optional<int32_t>, 256> fallback_ids_;
  std::optional<int32_t> unknown_id_;
  std::bitset<256> never_joins_space_;  // bytes that no merge joins to a "▁" after them
  bool fuse_unknown_;
  bool ignore_merges_;
  mutable WordCache cache_;
};

}  // namespace finetune::tokenizers
