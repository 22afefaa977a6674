#include "dist/group.h"

#include <ATen/ops/empty_like.h>

#include <cstring>
#include <deque>
#include <set>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "dist/monitor.h"

namespace finetune {
namespace {

constexpr size_t kChunkBytes = 4 << 20;  // the store refuses values over 8 MiB

std::string_view bytes_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

void fill(const at::Tensor& tensor, std::string_view bytes) {
  ensure(bytes.size() == tensor.nbytes(), "both ends of a transfer have the same size");
  if (!bytes.empty()) std::memcpy(tensor.data_ptr(), bytes.data(), bytes.size());
}

// CPU ranks, which leave messages for each other in rank 0's store.
class StoreGroup final : public Group {
 public:
  StoreGroup(const World& world, RankRange members, std::string name)
      : Group(world, members),
        name_(std::move(name)),
        store_(open_store(address_of_rank_0(world), world.monitor->store_port())) {}

  // Each rank sums one slice, in rank order, and sends the sum to all ranks.
  void all_reduce(const at::Tensor& tensor) override {
    const std::vector<at::Tensor> slices = tensor.view(-1).tensor_split(size());
    for (const int peer : others()) push("collective", peer, bytes_of(slices[peer]));
    const at::Tensor& sum = slices[rank()];
    const std::string own(bytes_of(sum));
    const at::Tensor term = at::empty_like(sum);
    for (int peer = 0; peer < size(); ++peer) {
      fill(peer == 0 ? sum : term, peer == rank() ? own : pop("collective", peer));
      if (peer > 0) sum.add_(term);
    }
    share(slices);
  }

  Wait all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    const std::vector<at::Tensor> slices = whole.view(-1).tensor_split(size());
    slices[rank()].copy_(part.view(-1));
    share(slices);
    return [] {};
  }

  void connect(const std::vector<std::pair<int, int>>& /*pairs*/) override {}

  Wait send(const at::Tensor& tensor, int to) override {
    push("transfer", to, bytes_of(tensor));
    return [] {};
  }

  // The Wait fills the tensor, after the tensors of earlier receives from the same rank.
  Wait receive(const at::Tensor& tensor, int from) override {
    Inbox& inbox = inboxes_[from];
    inbox.unfilled.push_back(tensor);
    return [this, &inbox, from, ticket = inbox.filled + inbox.unfilled.size()] {
      for (; inbox.filled < ticket; ++inbox.filled) {
        fill(inbox.unfilled.front(), pop("transfer", from));
        inbox.unfilled.pop_front();
      }
    };
  }

 private:
  struct Inbox {
    std::deque<at::Tensor> unfilled;
    size_t filled = 0;
  };

  // Goes through rank 0, so that the number of messages grows with the ranks and not with their square.
  Json exchange(const Json& own) override {
    std::string bytes;
    if (rank() != 0) {
      Json::to_cbor(own, bytes);
      push("collective", 0, bytes);
      return Json::from_cbor(pop("collective", 0));
    }
    Json all = Json::array({own});
    for (const int peer : others()) all.push_back(Json::from_cbor(pop("collective", peer)));
    Json::to_cbor(all, bytes);
    for (const int peer : others()) push("collective", peer, bytes);
    return all;
  }

  std::vector<int> others() const {
    std::vector<int> peers;
    for (int offset = 1; offset < size(); ++offset) peers.push_back((rank() + offset) % size());
    return peers;
  }

  // Two ranks have a queue of each `kind` in each direction. Each chunk of a message has its own key, because
  // TCPStore's own queues can wake a reader with nothing to read. A short chunk, which may be empty, ends a message.
  std::string next_key(const char* kind, int from, int to) {
    const std::string queue = fmt::format("{}/{}/{}/{}", name_, kind, from, to);
    return fmt::format("{}/{}", queue, chunks_[queue]++);
  }

  // Does not wait for the reader.
  void push(const char* kind, int to, std::string_view message) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(message.data());
    for (size_t begin = 0; begin <= message.size(); begin += kChunkBytes)
      store_->set(next_key(kind, rank(), to),
                  std::vector(bytes + begin, bytes + std::min(begin + kChunkBytes, message.size())));
  }

  std::string pop(const char* kind, int from) {
    for (std::string message;;) {
      const std::string key = next_key(kind, from, rank());
      const std::vector<uint8_t> chunk = store_->get(key);
      store_->deleteKey(key);
      message.append(reinterpret_cast<const char*>(chunk.data()), chunk.size());
      if (chunk.size() < kChunkBytes) return message;
    }
  }

  // Sends this rank's slice and fills the others.
  void share(const std::vector<at::Tensor>& slices) {
    for (const int peer : others()) push("collective", peer, bytes_of(slices[rank()]));
    for (const int peer : others()) fill(slices[peer], pop("collective", peer));
  }

  std::string name_;
  std::shared_ptr<c10d::TCPStore> store_;
  std::map<std::string, int64_t> chunks_;  // pushed or popped so far, by queue
  std::map<int, Inbox> inboxes_;
};

// Checks the arguments for every transport, so that code that works on CPUs also works on GPUs, and tells the monitor
// of each operation. A group of one has no transport.
class CheckedGroup final : public Group {
 public:
  CheckedGroup(const World& world, RankRange members, at::Device device)
      : Group(world, members),
        monitor_(world.monitor),
        first_(members.first),
        whole_(size() == world.size),
        device_(device) {
    if (size() == 1) return;
    ensure(monitor_ != nullptr, "a group is joined inside run_rank");
    static int groups_joined = 0;
    const std::string name = fmt::format("group{}-{}", groups_joined++, first_);
    begin_collective();
    transport_ = std::make_unique<StoreGroup>(world, members, name);
    if (device.is_cuda()) transport_ = make_nccl_group(world, name, device, std::move(transport_));
  }

  void all_reduce(const at::Tensor& tensor) override {
    check(tensor);
    if (!transport_) return;
    begin_collective();
    transport_->all_reduce(tensor);
  }

  Wait all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    check(whole);
    check(part);
    ensure(whole.dtype() == part.dtype() && whole.numel() == part.numel() * size(), "the parts make up the whole");
    if (!transport_) {
      whole.view(-1).copy_(part.view(-1));
      return [] {};
    }
    begin_collective();
    return transport_->all_gather(whole, part);
  }

  void connect(const std::vector<std::pair<int, int>>& pairs) override {
    std::vector<std::pair<int, int>> fresh;
    for (const auto& [first, second] : pairs) {
      ensure(std::min(first, second) >= 0 && std::max(first, second) < size(), "pairs are of this group's ranks");
      if (first != second && pairs_.insert(std::minmax(first, second)).second) fresh.emplace_back(first, second);
    }
    if (fresh.empty()) return;
    begin_collective();
    transport_->connect(fresh);
  }

  Wait send(const at::Tensor& tensor, int to) override {
    check_transfer(tensor, to);
    monitor_->record([&](Activity& activity) { ++activity.sends[first_ + to]; });
    return transport_->send(tensor, to);
  }

  Wait receive(const at::Tensor& tensor, int from) override {
    check_transfer(tensor, from);
    monitor_->record([&](Activity& activity) { ++activity.receives[first_ + from]; });
    return transport_->receive(tensor, from);
  }

 private:
  Json exchange(const Json& own) override {
    if (!transport_) return Json::array({own});
    begin_collective();
    return transport_->gather(own);
  }

  // Subgroups run at their own pace, so a subgroup's collective counts as a transfer each way with every member.
  void begin_collective() const {
    monitor_->record([this](Activity& activity) {
      if (whole_) ++activity.collectives;
      for (int member = 0; !whole_ && member < size(); ++member) {
        if (member == rank()) continue;
        ++activity.sends[first_ + member];
        ++activity.receives[first_ + member];
      }
    });
  }

  void check(const at::Tensor& tensor) const {
    ensure(tensor.is_contiguous() && tensor.device().type() == device_.type(),
           "a group's tensors are contiguous and on its device");
  }

  void check_transfer(const at::Tensor& tensor, int peer) const {
    check(tensor);
    ensure(pairs_.contains(std::minmax({rank(), peer})), "Group::connect comes before send and receive");
  }

  std::shared_ptr<Monitor> monitor_;
  int first_;   // the run's number for this group's rank 0
  bool whole_;  // the group has all the run's ranks
  at::Device device_;
  std::set<std::pair<int, int>> pairs_;
  std::unique_ptr<Group> transport_;
};

}  // namespace

std::unique_ptr<Group> join_group(const World& world, at::Device device) {
  return std::make_unique<CheckedGroup>(world, RankRange{0, world.size}, device);
}

std::unique_ptr<Group> join_subgroup(const World& world, at::Device device, int size) {
  ensure(size > 0 && world.size % size == 0, "subgroups have equal sizes");
  return std::make_unique<CheckedGroup>(world, RankRange{world.rank / size * size, size}, device);
}

}  // namespace finetune
