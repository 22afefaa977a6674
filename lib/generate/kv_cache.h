#pragma once

#include "engine/budget.h"

namespace finetune {

// The keys and values of some sequences, one in each slot. A token's lie at any place of one pool, which a table on the
// device names. So sequences with a common prefix share its places, and a place is free when the last of them ends.
class KvCache {
 public:
  // `bytes` has room for the places.
  KvCache(const ModelSetup& setup, const CacheSize& size, const Tensor& bytes);

  const CacheSize& size() const { return size_; }
  const Tensor& layers() const { return layers_; }  // as in CacheUse
  const Tensor& table() const { return table_; }
  int64_t entry(int64_t slot, int64_t position) const { return (slot * size_.capacity) + position; }

  // The places that no sequence has, or may yet ask for.
  int64_t unreserved() const { return std::ssize(free_) - reserved_; }
  // For a sequence of up to `length` tokens, whose first `shared` are those in the slot `donor`.
  void open(int64_t slot, int64_t length, int64_t donor, int64_t shared);
  void close(int64_t slot);
  // Of a token that the sequence has, or of its next. The caller writes that one into the table.
  int64_t place(int64_t slot, int64_t position);

 private:
  struct Slot {
    std::vector<int64_t> places;
    int64_t length = 0;
  };

  CacheSize size_;
  Tensor layers_;
  Tensor table_;
  std::vector<Slot> slots_;
  std::vector<int32_t> users_;  // by place
  std::vector<int64_t> free_;   // a stack, so that memory that is never needed is never touched
  int64_t reserved_ = 0;
};

}  // namespace finetune
