#include "simd/kernels.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/native/CPUBlas.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace finetune::simd {
namespace {

// Waking a thread takes about as long as a decoding matmul, so threads spin through the gaps between such matmuls.
constexpr std::chrono::microseconds kSpinTime(100);

class Signal {
 public:
  template <typename Condition>
  void wait(Condition holds) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (holds()) return;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, holds);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    { const std::lock_guard between_check_and_sleep(mutex_); }
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

class Pool {
 public:
  explicit Pool(int threads) {
    for (int i = 1; i < threads; ++i) {
      std::thread([this] {
        while (true) {
          started_.wait([&] { return unclaimed_ > 0; });
          work();
        }
      }).detach();
    }
  }

  void run(int64_t count, c10::function_ref<void(int64_t)> task) {
    task_ = task;
    count_ = unfinished_ = count;
    unclaimed_ = count;
    started_.notify();
    work();
    finished_.wait([&] { return unfinished_ == 0; });
    if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, {}));
  }

 private:
  // A thread reads task_ and count_ only after claiming a task, and `run` cannot return before that task ends.
  void work() {
    for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      try {
        task_(count_ - left);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
      if (--unfinished_ == 0) finished_.notify();
    }
  }

  c10::function_ref<void(int64_t)> task_;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  Signal started_;
  Signal finished_;
};

}  // namespace

extern const Kernels kGeneric, kAvx2, kAvx512;

#ifdef __x86_64__
const Kernels& cpu() {
  static const std::string capability = at::get_cpu_capability();
  static const Kernels& chosen = capability == "AVX512" ? kAvx512 : capability == "AVX2" ? kAvx2 : kGeneric;
  return chosen;
}
bool has_bfloat16_matmul() { return &cpu() == &kAvx512 && __builtin_cpu_supports("avx512bf16"); }
int64_t bfloat16_multiple() { return __builtin_cpu_supports("amx-bf16") ? 32 : 8; }
#else
const Kernels& cpu() { return kGeneric; }
bool has_bfloat16_matmul() { return false; }
int64_t bfloat16_multiple() { return 8; }
#endif

// LibTorch links oneDNN statically, and exports only this entry to its microkernel.
void multiply_bfloat16(int64_t rows, int64_t columns, int64_t depth, const void* a, int64_t a_stride, const void* b,
                       float* c, int64_t bc_stride, bool adds) {
  at::native::cpublas::brgemm(rows, columns, depth, a_stride, bc_stride, bc_stride, adds,
                              static_cast<const at::BFloat16*>(a), static_cast<const at::BFloat16*>(b), c,
                              /*is_vnni=*/true);
}

int thread_count() {
  static const int count = at::get_num_threads();
  return count;
}

void parallel(int64_t count, c10::function_ref<void(int64_t)> task) {
  if (count > 1 && thread_count() > 1) {
    static Pool& pool = *new Pool(thread_count());  // its threads last as long as the process
    return pool.run(count, task);
  }
  for (int64_t index = 0; index < count; ++index) task(index);
}

float* workspace(Workspace which, int64_t count) {
  struct alignas(64) Line {
    std::array<float, 16> values;
  };
  thread_local std::array<std::vector<Line>, 3> all;
  std::vector<Line>& lines = all.at(static_cast<size_t>(which));
  if (std::ssize(lines) * 16 <= count) lines = std::vector<Line>((count / 16) + 1);
  return reinterpret_cast<float*>(lines.data());
}

SerialLibTorch::SerialLibTorch() : before_(at::get_num_threads()) {
  thread_count();
  at::set_num_threads(1);
}

SerialLibTorch::~SerialLibTorch() { at::set_num_threads(before_); }

}  // namespace finetune::simd
