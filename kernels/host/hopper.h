#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstring>
#include <deque>
#include <functional>
#include <stdexcept>
#include <utility>
#include <vector>

// The instructions of kernels/common/hopper.cuh, after the PTX manual. Each takes effect as late as a card may let it:
// when its thread waits for it. A missing wait, or a buffer that is refilled too soon, thus gives wrong results.
namespace finetune::kernels {

// One thread's asynchronous work of one kind.
class PendingWork {
 public:
  void start(std::function<void()> work) { open_.push_back(std::move(work)); }
  void commit() { groups_.push_back(std::exchange(open_, {})); }
  void finish(size_t pending) {
    for (; groups_.size() > pending; groups_.pop_front()) {
      for (const auto& work : groups_.front()) work();
    }
  }

  static PendingWork& copies() { return of_thread(0); }
  static PendingWork& products() { return of_thread(1); }

 private:
  static PendingWork& of_thread(size_t kind) {
    static auto& all = *new std::array<std::array<PendingWork, 2>, 1024>;
    return all[threadIdx.x][kind];
  }

  std::vector<std::function<void()>> open_;
  std::deque<std::vector<std::function<void()>>> groups_;
};

inline void start_copy(const void* from, void* to) {
  if ((reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to)) % 16 != 0)
    throw std::logic_error("an asynchronous copy is not aligned");
  PendingWork::copies().start([=] { std::memcpy(to, from, 16); });
}
inline void commit_copies() { PendingWork::copies().commit(); }
template <int Pending>
void finish_copies() {
  PendingWork::copies().finish(Pending);
}

inline void begin_products() {}
inline void commit_products() { PendingWork::products().commit(); }
template <int Pending>
void finish_products(WarpgroupSums& /*sums*/) {
  PendingWork::products().finish(Pending);
}

// The 128-byte swizzle: bits 7 to 9 of an address flip bits 4 to 6.
template <typename T>
float read_swizzled(const T* element) {
  const auto address = reinterpret_cast<uintptr_t>(element);
  const auto moved = static_cast<intptr_t>((address ^ (address >> 3U & 0x70U)) - address);
  return static_cast<float>(element[moved / static_cast<intptr_t>(sizeof(T))]);
}

// wgmma.m64n128k16, whose warp w has rows 16 w to 16 w + 15.
template <bool ByTerm, typename T>
void start_product(WarpgroupSums& sums, const T* a, const T* b, int term) {
  const size_t first_row = (threadIdx.x / 32 % 4 * 16) + (threadIdx.x % 32 / 4);
  const size_t first_column = size_t{threadIdx.x % 4} * 2;
  PendingWork::products().start([=, &sums] {
    for (size_t k = term; k < static_cast<size_t>(term) + 16; ++k) {
      const std::array left = {read_swizzled(a + (first_row * kLine) + k),
                               read_swizzled(a + ((first_row + 8) * kLine) + k)};
      for (size_t i = 0; i < kWarpgroupColumns / 4; ++i) {
        const size_t column = (i / 2 * 8) + first_column + (i % 2);
        const size_t line = ByTerm ? (column / kLine * kLine) + k : column;
        const float right = read_swizzled(b + (line * kLine) + (ByTerm ? column % kLine : k));
        sums[i / 2][i % 2] += left[0] * right;
        sums[i / 2][2 + (i % 2)] += left[1] * right;
      }
    }
  });
}

}  // namespace finetune::kernels
