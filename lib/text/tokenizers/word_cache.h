#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace finetune::tokenizers {

// The ids of words met before, shared by all threads without locks. A slot is written once and never replaced:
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

}  // namespace finetune::tokenizers
