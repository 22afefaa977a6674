#include "simd/threads.h"

#include <ATen/Parallel.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace finetune::simd {
namespace {

// Waking a thread takes about as long as one of decoding's matmuls, so it stays awake over the gaps between those.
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
  using Task = void (*)(const void*, int64_t);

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

  void run(int64_t count, Task task, const void* context) {
    task_ = task;
    context_ = context;
    count_ = unfinished_ = count;
    unclaimed_ = count;
    started_.notify();
    work();
    finished_.wait([&] { return unfinished_ == 0; });
    if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, {}));
  }

 private:
  // The job is read only after a claim, and cannot end before that task does.
  void work() {
    for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      try {
        task_(context_, count_ - left);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
      if (--unfinished_ == 0) finished_.notify();
    }
  }

  Task task_ = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  Signal started_;
  Signal finished_;
};

}  // namespace

int thread_count() {
  static const int count = at::get_num_threads();
  return count;
}

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  if (count > 1 && thread_count() > 1) {
    static Pool& pool = *new Pool(thread_count());  // its threads last as long as the process
    return pool.run(count, task, context);
  }
  for (int64_t index = 0; index < count; ++index) task(context, index);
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
