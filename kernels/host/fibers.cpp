#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <vector>

#include "stack_switch.h"

dim3 gridDim, blockDim, blockIdx, threadIdx;

namespace {

constexpr unsigned kLanes = 32;
constexpr unsigned kMostThreads = 1024;

using Stack = std::array<void*, (64 << 10) / sizeof(void*)>;

struct Barrier {
  unsigned arrived = 0;
  unsigned generation = 0;
};

// Runs one thread of each block in turn.
struct Fiber {
  std::unique_ptr<Stack> stack = std::make_unique_for_overwrite<Stack>();  // most of its pages are never touched
  Place place{};
  bool finished = false;
  const Barrier* barrier = nullptr;  // the latest barrier waited at, and its generation
  unsigned generation = 0;
  unsigned exchanges = 0;
};

std::vector<Fiber> fibers;
Place host;  // the caller of run_grid
Barrier block_barrier;
std::array<Barrier, kMostThreads / kLanes> warp_barriers;
std::array<std::array<Offer, kMostThreads>, 2> offers;  // double-buffered, so an exchange needs one barrier
const std::function<void()>* thread_body = nullptr;

// Chooses the next thread that can move. Odd blocks take theirs in reverse order, which exposes a missing barrier.
Place& next_place() {
  const unsigned threads = blockDim.x;
  const unsigned stride = blockIdx.x % 2 == 0 ? 1 : threads - 1;
  for (unsigned turn = 0; turn < threads; ++turn) {
    threadIdx.x += stride;
    if (threadIdx.x >= threads) threadIdx.x -= threads;
    Fiber& fiber = fibers[threadIdx.x];
    if (!fiber.finished && (fiber.barrier == nullptr || fiber.barrier->generation != fiber.generation))
      return fiber.place;
  }
  return host;
}

void wait_at(Barrier& barrier, unsigned threads) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.barrier = &barrier;
  fiber.generation = barrier.generation;
  if (++barrier.arrived == threads) barrier = {0, barrier.generation + 1};
  switch_between(fiber.place, next_place());
}

void fiber_main() {
  const size_t index = fibers.size() - 1;
  switch_between(fibers[index].place, host);
  while (true) {
    (*thread_body)();
    fibers[index].finished = true;
    switch_between(fibers[index].place, next_place());
  }
}

void run_block() {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    fibers[thread].finished = false;
    fibers[thread].barrier = nullptr;
    fibers[thread].exchanges = 0;
  }
  threadIdx = dim3(blockIdx.x % 2 == 0 ? blockDim.x - 1 : 0, 0);  // the one before the first
  switch_between(host, next_place());
  if (!std::all_of(fibers.begin(), fibers.begin() + blockDim.x, std::mem_fn(&Fiber::finished)))
    throw std::logic_error("some threads of a block never reach its barrier");
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier)
void __syncthreads() { wait_at(block_barrier, blockDim.x); }

void __syncwarp() { wait_at(warp_barriers[threadIdx.x / kLanes], kLanes); }

float __shfl_xor_sync(unsigned /*mask*/, float value, int distance) {
  const unsigned thread = threadIdx.x;
  auto& all = offers[fibers[thread].exchanges++ % 2];
  all[thread][0] = value;  // as exchange_in_warp, without its copy of a whole offer
  __syncwarp();
  return all[thread ^ distance][0];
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
  while (fibers.size() < blockDim.x) start_on(*fibers.emplace_back().stack, host, fiber_main);
  thread_body = &thread;
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
  }
  return cudaSuccess;
}
