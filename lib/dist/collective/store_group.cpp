#include <ATen/ops/empty_like.h>

#include <cstring>
#include <deque>
#include <map>

#include "base/error.h"
#include "dist/collective/group.h"
#include "dist/supervise/monitor.h"
#include "dist/supervise/rendezvous.h"

namespace finetune {
namespace {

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
  StoreGroup(const World& world, std::string name)
      : rank_(world.rank),
        size_(world.size),
        name_(std::move(name)),
        store_(address_of_rank_0(world), world.monitor->store_port()) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  // Each rank sums one slice, in rank order, and hands it to all.
  void all_reduce(const at::Tensor& tensor) override {
    const std::vector<at::Tensor> slices = tensor.view(-1).tensor_split(size_);
    for (const int peer : others()) push(peer, bytes_of(slices[peer]));
    const at::Tensor& sum = slices[rank_];
    const std::string own(bytes_of(sum));
    const at::Tensor term = at::empty_like(sum);
    for (int peer = 0; peer < size_; ++peer) {
      fill(peer == 0 ? sum : term, peer == rank_ ? own : pop(peer));
      if (peer > 0) sum.add_(term);
    }
    share(slices);
  }

  Wait all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    const std::vector<at::Tensor> slices = whole.view(-1).tensor_split(size_);
    slices[rank_].copy_(part.view(-1));
    share(slices);
    return [] {};
  }

  void connect(const std::vector<std::pair<int, int>>& /*pairs*/) override {}

  Wait send(const at::Tensor& tensor, int to) override {
    store_.push(queue("transfer", rank_, to), bytes_of(tensor));
    return [] {};
  }

  // The work is done in the wait, along with that of earlier receives from the same rank.
  Wait receive(const at::Tensor& tensor, int from) override {
    Inbox& inbox = inboxes_[from];
    inbox.unfilled.push_back(tensor);
    return [this, &inbox, from, ticket = inbox.filled + inbox.unfilled.size()] {
      for (; inbox.filled < ticket; ++inbox.filled) {
        fill(inbox.unfilled.front(), store_.pop(queue("transfer", from, rank_)));
        inbox.unfilled.pop_front();
      }
    };
  }

  // Through rank 0, so that the number of messages grows with the ranks and not with their square.
  std::vector<std::string> all_gather_text(const std::string& message) override {
    if (rank_ != 0) {
      push(0, message);
      return unpack(pop(0));
    }
    std::string all = pack(message);
    for (const int peer : others()) all += pack(pop(peer));
    for (const int peer : others()) push(peer, all);
    return unpack(all);
  }

 private:
  struct Inbox {
    std::deque<at::Tensor> unfilled;
    size_t filled = 0;
  };

  static std::string pack(const std::string& message) { return fmt::format("{}:{}", message.size(), message); }

  static std::vector<std::string> unpack(const std::string& all) {
    std::vector<std::string> messages;
    for (size_t at = 0; at < all.size();) {
      const size_t colon = all.find(':', at);
      messages.push_back(all.substr(colon + 1, std::stoull(all.substr(at, colon - at))));
      at = colon + 1 + messages.back().size();
    }
    return messages;
  }

  std::vector<int> others() const {
    std::vector<int> peers;
    for (int step = 1; step < size_; ++step) peers.push_back((rank_ + step) % size_);
    return peers;
  }

  std::string queue(const char* kind, int from, int to) const {
    return fmt::format("{}/{}/{}/{}", name_, kind, from, to);
  }
  void push(int to, std::string_view bytes) { store_.push(queue("collective", rank_, to), bytes); }
  std::string pop(int from) { return store_.pop(queue("collective", from, rank_)); }

  // Sends this rank's slice and fills the others.
  void share(const std::vector<at::Tensor>& slices) {
    for (const int peer : others()) push(peer, bytes_of(slices[rank_]));
    for (const int peer : others()) fill(slices[peer], pop(peer));
  }

  int rank_;
  int size_;
  std::string name_;
  Store store_;
  std::map<int, Inbox> inboxes_;
};

}  // namespace

std::unique_ptr<Group> make_store_group(const World& world, const std::string& name) {
  return std::make_unique<StoreGroup>(world, name);
}

}  // namespace finetune
