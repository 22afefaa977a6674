#pragma once

#include <ATen/core/Tensor.h>

#include "base/json.h"
#include "dist/world.h"

namespace finetune {

// Consecutive ranks of a run.
struct RankRange {
  int first;
  int count;
};

// The ranks of one run, or of one replica, numbered from 0. Tensors are contiguous and on the group's device; they
// travel by NCCL between GPUs and through the rendezvous store between CPUs. A lost or stalled rank ends the run with
// exit code 4 and is named (see run_rank).
// One thread uses all the groups, and any two ranks make their common collective calls in the same order.
class Group {
 public:
  // Call a Wait before touching its tensors again. On a GPU the current stream waits, not the host.
  using Wait = std::function<void()>;

  Group(const World& world, RankRange members) : rank_(world.rank - members.first), size_(members.count) {}
  virtual ~Group() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Sums in place. Every rank gets the same bits.
  virtual void all_reduce(const at::Tensor& tensor) = 0;
  // whole = every rank's part, in rank order.
  virtual Wait all_gather(const at::Tensor& whole, const at::Tensor& part) = 0;
  // Prepares send and receive, both ways, between the two ranks of each pair. Every rank calls connect with the same
  // pairs, before the first transfer: NCCL blocks both ends while it connects, which would deadlock a running pipeline.
  virtual void connect(const std::vector<std::pair<int, int>>& pairs) = 0;
  // On a GPU, a rank's transfers and collectives run one after another, and a send may last until it is received. So
  // there must be one order of all the run's transfers, in which every rank starts its own.
  virtual Wait send(const at::Tensor& tensor, int to) = 0;
  virtual Wait receive(const at::Tensor& tensor, int from) = 0;

  // Every rank's value, in rank order. A message is any value that converts to Json. Messages go through the host as
  // CBOR, which keeps every double, NaN included, and any bytes in a string.
  template <typename T>
  std::vector<T> gather(const T& own) {
    const Json all = exchange(Json(own));
    return all.get<std::vector<T>>();
  }
  // Rank 0's value.
  template <typename T>
  T broadcast(const T& own) {
    return gather(rank() == 0 ? own : T()).front();
  }
  bool any(bool own) { return std::ranges::count(gather(own), true) > 0; }
  // Goes through the host, so NCCL's own timeout does not apply.
  void barrier() { exchange(nullptr); }

 private:
  // Returns a list of every rank's message.
  virtual Json exchange(const Json& own) = 0;

  int rank_;
  int size_;
};

// `world` is the World that run_rank hands to its body. A world of one opens no socket.
std::unique_ptr<Group> join_group(const World& world, at::Device device);
// After join_group, on all ranks together: divides them into groups of `size` consecutive ranks. Returns this rank's.
std::unique_ptr<Group> join_subgroup(const World& world, at::Device device, int size);

// join_group's transport between GPUs. `name` is the group's prefix in the store, and `host` carries the messages.
std::unique_ptr<Group> make_nccl_group(const World& world, const std::string& name, at::Device device,
                                       std::unique_ptr<Group> host);

// All ranks call the checks below together.

// Times one all-reduce of `bytes`, checks the sums and logs the time, so that a broken link shows at once.
// Returns the seconds; a world of one does nothing.
double time_all_reduce(Group& group, c10::Device device, int64_t bytes);

// Times and checks an all-gather of `bytes` in all, without logging.
double time_all_gather(Group& group, c10::Device device, int64_t bytes);

// Connects each rank with the next, and checks that `bytes` arrive whole in both directions.
void check_neighbours(Group& group, c10::Device device, int64_t bytes);

// Checks the sums of all-reduces of several sizes and types. NCCL uses a different algorithm and buffers for each.
void check_all_reduces(Group& group, c10::Device device, int64_t most_bytes);

// Unless all ranks give the same names and values (such as hashes), each rank throws an Error with `code` that says
// what differs on which ranks, and ends with `advice`.
void require_agreement(Group& group, const std::map<std::string, std::string>& values, ExitCode code,
                       const std::string& advice = "Give every machine the same program, config, data and model.");

}  // namespace finetune
