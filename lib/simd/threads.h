#pragma once

#include <cstdint>

// The threads that the CPU's kernels run on: as many as LibTorch had at their first use.
//
// OpenMP would make every region wait for all its threads, which spin meanwhile. That is ruinous beside other work.
// Here a task goes to whichever thread asks first, so one that has lost its core holds up no more than its own task,
// and a thread with nothing to do soon sleeps.
namespace finetune::simd {

int thread_count();

// Calls task(context, 0) to task(context, count - 1), and rethrows an exception if any throws. One thread at a time may
// call it, and a task may not.
void run_tasks(int64_t count, void (*task)(const void* context, int64_t index), const void* context);

template <typename Task>
void parallel(int64_t count, const Task& task) {
  run_tasks(
      count, [](const void* context, int64_t index) { (*static_cast<const Task*>(context))(index); }, &task);
}

// Uninitialised memory that the calling thread keeps. An op may hold its own while it calls a matmul; and the thread
// that starts tasks may lend them a third.
enum class Workspace { OfMatmul, OfTask, Shared };
float* workspace(Workspace which, int64_t count);

// While one lives, LibTorch's own ops run on the calling thread alone, so that no OpenMP thread spins against these.
class SerialLibTorch {
 public:
  SerialLibTorch();
  SerialLibTorch(const SerialLibTorch&) = delete;
  SerialLibTorch& operator=(const SerialLibTorch&) = delete;
  ~SerialLibTorch();

 private:
  int before_;
};

}  // namespace finetune::simd
