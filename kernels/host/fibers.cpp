#include <cuda_runtime.h>
#include <ucontext.h>

#include <array>
#include <stdexcept>
#include <vector>

dim3 gridDim, blockDim, blockIdx, threadIdx;

namespace {

constexpr unsigned kLanes = 32;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = 32 << 10;

struct Barrier {
  unsigned arrived = 0;
  unsigned generation = 0;
};

struct Fiber {
  ucontext_t context{};
  std::vector<char> stack = std::vector<char>(kStackBytes);
  bool finished = false;
  const Barrier* barrier = nullptr;  // the one that it last waited at, and in which generation
  unsigned generation = 0;
  unsigned shuffles = 0;
  std::array<float, 2> offered{};  // by turns, so that one barrier a shuffle is enough
};

std::vector<Fiber> fibers;
ucontext_t scheduler;
Barrier block_barrier;
std::array<Barrier, kMostThreads / kLanes> warp_barriers;
const std::function<void()>* thread_body = nullptr;

void wait_at(Barrier& barrier, unsigned threads) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.barrier = &barrier;
  fiber.generation = barrier.generation;
  if (++barrier.arrived == threads) barrier = {0, barrier.generation + 1};
  swapcontext(&fiber.context, &scheduler);
}

void fiber_main() {
  (*thread_body)();
  fibers[threadIdx.x].finished = true;
}

void reset(Fiber& fiber) {
  getcontext(&fiber.context);
  fiber.context.uc_stack = {.ss_sp = fiber.stack.data(), .ss_flags = 0, .ss_size = fiber.stack.size()};
  fiber.context.uc_link = &scheduler;
  makecontext(&fiber.context, fiber_main, 0);
  fiber.finished = false;
  fiber.barrier = nullptr;
  fiber.shuffles = 0;
}

// Odd blocks run their threads backwards, so that a missing barrier shows.
void run_block() {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) reset(fibers[thread]);
  for (unsigned running = blockDim.x; running > 0;) {
    bool moved = false;
    for (unsigned turn = 0; turn < blockDim.x; ++turn) {
      threadIdx = dim3(blockIdx.x % 2 == 0 ? turn : blockDim.x - 1 - turn, 0);
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.finished || (fiber.barrier != nullptr && fiber.barrier->generation == fiber.generation)) continue;
      swapcontext(&scheduler, &fiber.context);
      running -= fiber.finished ? 1 : 0;
      moved = true;
    }
    if (!moved) throw std::logic_error("some threads of a block never reach its barrier");
  }
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier)
void __syncthreads() { wait_at(block_barrier, blockDim.x); }

float __shfl_xor_sync(unsigned /*mask*/, float value, int distance) {
  const unsigned thread = threadIdx.x;
  const unsigned turn = fibers[thread].shuffles++ % 2;
  fibers[thread].offered[turn] = value;
  wait_at(warp_barriers[thread / kLanes], kLanes);
  return fibers[thread ^ distance].offered[turn];
}
// NOLINTEND(bugprone-reserved-identifier)

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  if (blockDim.x == 0 || blockDim.x > kMostThreads || gridDim.y > 65535) return cudaErrorInvalidConfiguration;
  if (fibers.size() < blockDim.x) fibers.resize(blockDim.x);
  thread_body = &thread;
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
  }
  return cudaSuccess;
}
