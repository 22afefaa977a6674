#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/json.h"
#include "dist/launch/world.h"

namespace finetune {

// The ranks of one run. Tensors are contiguous and on the group's device; they travel by NCCL between GPUs and through
// the rendezvous store between CPUs. A lost or stalled rank ends the run with exit code 4 and is named (see run_rank).
// One thread uses a group, and all ranks make the same collective calls in the same order.
class Group {
 public:
  // Call it before touching the tensors again. On a GPU the current stream waits, not the host.
  using Wait = std::function<void()>;

  virtual ~Group() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Sums in place. Every rank gets the same bits.
  virtual void all_reduce(const at::Tensor& tensor) = 0;
  // whole = every rank's part, in rank order.
  virtual Wait all_gather(const at::Tensor& whole, const at::Tensor& part) = 0;
  // Readies send and receive, both ways, between the two ranks of each pair. Every rank calls it with the same pairs,
  // before the first transfer: NCCL blocks both ends while it connects, which would deadlock a running pipeline.
  virtual void connect(const std::vector<std::pair<int, int>>& pairs) = 0;
  // On a GPU, a rank's transfers and collectives run one after another, and a send may last until it is received. So
  // there must be one order of all the run's transfers, in which every rank starts its own.
  virtual Wait send(const at::Tensor& tensor, int to) = 0;
  virtual Wait receive(const at::Tensor& tensor, int from) = 0;
  // Every rank's bytes, in rank order, through the host. Callers use the typed forms below.
  virtual std::vector<std::string> all_gather_text(const std::string& message) = 0;
  std::string broadcast_text(const std::string& of_rank_0) { return all_gather_text(of_rank_0).front(); }

  // Every rank's value, in rank order. A message is any value that converts to Json, and travels as CBOR, which keeps
  // every double, NaN included, and any bytes in a string.
  template <typename T>
  std::vector<T> gather(const T& own) {
    std::string bytes;
    Json::to_cbor(Json(own), bytes);
    std::vector<T> all;
    for (const std::string& message : all_gather_text(bytes)) all.push_back(Json::from_cbor(message).get<T>());
    return all;
  }
  // Rank 0's value.
  template <typename T>
  T broadcast(const T& own) {
    return gather(rank() == 0 ? own : T()).front();
  }
  bool any(bool own) { return std::ranges::count(gather(own), true) > 0; }
  // Through the host too, so NCCL's own timeout does not apply.
  void barrier() { all_gather_text(""); }
};

// `world` is the one that run_rank hands to its body. A world of one opens no socket.
std::unique_ptr<Group> join_group(const World& world, at::Device device);

// The groups behind join_group, which checks the arguments for them. `name` is the group's own part of the store.

std::unique_ptr<Group> make_store_group(const World& world, const std::string& name);

// `host` carries what is not a tensor.
std::unique_ptr<Group> make_nccl_group(const World& world, const std::string& name, at::Device device,
                                       std::unique_ptr<Group> host);

}  // namespace finetune
