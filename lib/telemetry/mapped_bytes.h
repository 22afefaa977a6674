#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <new>
#include <string_view>

namespace finetune {

// Bytes whose memory goes back to the system with them. malloc would keep each thread's largest for that thread's
// arena.
class MappedBytes {
 public:
  MappedBytes() = default;
  MappedBytes(const MappedBytes&) = delete;
  MappedBytes& operator=(const MappedBytes&) = delete;
  ~MappedBytes() { clear(); }

  std::string_view view() const { return {data_, size_}; }

  void append(std::string_view more) {
    if (size_ + more.size() > capacity_) grow(std::bit_ceil(size_ + more.size()));
    std::ranges::copy(more, data_ + size_);
    size_ += more.size();
  }

  void clear() {
    if (data_ != nullptr) munmap(data_, capacity_);
    data_ = nullptr;
    size_ = capacity_ = 0;
  }

 private:
  void grow(size_t capacity) {
    void* pages = data_ == nullptr ? mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                                   : mremap(data_, capacity_, capacity, MREMAP_MAYMOVE);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<char*>(pages);
    capacity_ = capacity;
  }

  char* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace finetune
