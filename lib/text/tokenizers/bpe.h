#pragma once

#include <array>
#include <atomic>
#include <bitset>
#include <memory>
#include <span>
#include <unordered_map>

#include "base/json.h"

namespace finetune::tokenizers {

// The ids of words already encoded, shared by all threads without locks. A slot is written once and never replaced:
// frequent words come early, and memory stays bounded.
class WordCache {
 public:
  WordCache() = default;
  WordCache(const WordCache&) = delete;
  WordCache& operator=(const WordCache&) = delete;
  ~WordCache() {
    for (const auto& slot : slots_) delete slot.load();
  }

  const std::vector<int32_t>* find(std::string_view word) const {
    if (word.size() > kLongestWord) return nullptr;
    const size_t hash = std::hash<std::string_view>()(word);
    for (size_t probe = 0; probe < kProbes; ++probe) {
      const Entry* entry = slots_[(hash + probe) % kSlots].load(std::memory_order_acquire);
      if (entry == nullptr) break;
      if (entry->word == word) return &entry->ids;
    }
    return nullptr;
  }

  void offer(std::string_view word, std::span<const int32_t> ids) {
    if (word.size() > kLongestWord) return;
    const size_t hash = std::hash<std::string_view>()(word);
    for (size_t probe = 0; probe < kProbes; ++probe) {
      auto& slot = slots_[(hash + probe) % kSlots];
      const Entry* occupant = slot.load(std::memory_order_relaxed);
      if (occupant != nullptr) continue;
      const auto* entry = new Entry{std::string(word), {ids.begin(), ids.end()}};
      if (!slot.compare_exchange_strong(occupant, entry, std::memory_order_release)) delete entry;
      return;
    }
  }

 private:
  static constexpr size_t kSlots = 1 << 17;
  static constexpr size_t kProbes = 4;
  static constexpr size_t kLongestWord = 64;

  struct Entry {
    std::string word;
    std::vector<int32_t> ids;
  };

  std::vector<std::atomic<const Entry*>> slots_{kSlots};
};

// Byte-pair encoding: a word starts as its characters, and the best-ranked merge applies until none does.
class Bpe {
 public:
  explicit Bpe(const Json& model);

  void encode(std::string_view word, std::vector<int32_t>& ids) const;

  size_t size() const { return ids_.size(); }
  std::optional<int32_t> id_of(std::string_view token) const;
  // Empty if there is no such token.
  std::string_view token(int32_t id) const {
    return id >= 0 && id < std::ssize(tokens_) ? std::string_view(tokens_[id]) : "";
  }

 private:
  struct Merge {
    uint32_t rank;
    int32_t id;
  };

  void read_vocabulary(const Json& vocabulary);
  void read_merges(const Json& merges);
  size_t independent_prefix(std::string_view word) const;
  std::vector<int32_t> spell(std::string_view word) const;
  std::vector<int32_t> merge(std::vector<int32_t> symbols) const;

  std::vector<std::string> tokens_;
  std::unordered_map<std::string_view, int32_t> ids_;  // the keys point into tokens_
  std::unordered_map<uint64_t, Merge> merges_;
  std::array<std::optional<int32_t>, 256> fallback_ids_;
  std::optional<int32_t> unknown_id_;
  std::bitset<256> never_joins_space_;  // bytes that no merge joins to a following "▁"
  bool fuse_unknown_;
  bool ignore_merges_;
  mutable WordCache cache_;
};

}  // namespace finetune::tokenizers
