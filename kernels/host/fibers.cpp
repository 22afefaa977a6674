#include <cuda_runtime.h>
#include <ucontext.h>

#include <array>
#include <stdexcept>
#include <vector>

dim3 gridDim, blockDim, blockIdx, threadIdx;

namespace {

constexpr unsigned kLanes = 32;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

// Where a fiber resumes. swapcontext makes a system call at every switch, whereas the compiler's own jumps do not.
using Place = std::array<void*, 5>;

__attribute__((noinline, no_sanitize("address"))) void jump_to(Place& place) { __builtin_longjmp(place.data(), 1); }

__attribute__((noinline, no_sanitize("address"))) void switch_between(Place& from, Place& to) {
  if (__builtin_setjmp(from.data()) == 0) jump_to(to);
}

struct Barrier {
  unsigned arrived = 0;
  unsigned generation = 0;
};

// Runs one thread of each block in turn.
struct Fiber {
  std::vector<char> stack = std::vector<char>(kStackBytes);
  Place place{};
  bool finished = false;
  const Barrier* barrier = nullptr;  // the latest barrier waited at, and its generation
  unsigned generation = 0;
  unsigned exchanges = 0;
};

std::vector<Fiber> fibers;
Place scheduler;
Barrier block_barrier;
std::array<Barrier, kMostThreads / kLanes> warp_barriers;
std::array<std::array<Offer, kMostThreads>, 2> offers;  // double-buffered, so an exchange needs one barrier
const std::function<void()>* thread_body = nullptr;

void wait_at(Barrier& barrier, unsigned threads) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.barrier = &barrier;
  fiber.generation = barrier.generation;
  if (++barrier.arrived == threads) barrier = {0, barrier.generation + 1};
  switch_between(fiber.place, scheduler);
}

void fiber_main() {
  for (const size_t index = fibers.size() - 1;; (*thread_body)()) {
    fibers[index].finished = true;
    switch_between(fibers[index].place, scheduler);
  }
}

// A context is needed only to get onto the new stack.
__attribute__((noinline, no_sanitize("address"))) void add_fiber() {
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = fibers.emplace_back().stack.data(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&start, fiber_main, 0);
  if (__builtin_setjmp(scheduler.data()) == 0) setcontext(&start);
}

// Odd blocks run their threads in reverse order, which exposes a missing barrier.
void run_block() {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    fibers[thread].finished = false;
    fibers[thread].barrier = nullptr;
    fibers[thread].exchanges = 0;
  }
  for (unsigned running = blockDim.x; running > 0;) {
    bool moved = false;
    for (unsigned turn = 0; turn < blockDim.x; ++turn) {
      threadIdx = dim3(blockIdx.x % 2 == 0 ? turn : blockDim.x - 1 - turn, 0);
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.finished || (fiber.barrier != nullptr && fiber.barrier->generation == fiber.generation)) continue;
      switch_between(scheduler, fiber.place);
      running -= fiber.finished ? 1 : 0;
      moved = true;
    }
    if (!moved) throw std::logic_error("some threads of a block never reach its barrier");
  }
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier)
void __syncthreads() { wait_at(block_barrier, blockDim.x); }

void __syncwarp() { wait_at(warp_barriers[threadIdx.x / kLanes], kLanes); }

float __shfl_xor_sync(unsigned /*mask*/, float value, int distance) {
  const unsigned lane = threadIdx.x % kLanes;
  return exchange_in_warp({value})[lane ^ distance][0];
}
// NOLINTEND(bugprone-reserved-identifier)

const Offer* exchange_in_warp(const Offer& own) {
  const unsigned thread = threadIdx.x;
  auto& all = offers[fibers[thread].exchanges++ % 2];
  all[thread] = own;
  __syncwarp();
  return &all[thread - (thread % kLanes)];
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  if (blockDim.x == 0 || blockDim.x > kMostThreads || gridDim.y > 65535) return cudaErrorInvalidConfiguration;
  while (fibers.size() < blockDim.x) add_fiber();
  thread_body = &thread;
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
  }
  return cudaSuccess;
}
