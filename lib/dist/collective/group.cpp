#include "dist/collective/group.h"

#include <set>

#include "base/error.h"
#include "dist/supervise/monitor.h"

namespace finetune {
namespace {

// Holds every transport to the same rules, so that what runs on CPUs runs on GPUs, and tells the monitor what this
// rank has begun. A world of one has no transport.
class CheckedGroup final : public Group {
 public:
  CheckedGroup(World world, at::Device device) : world_(std::move(world)), device_(device) {
    if (world_.size == 1) return;
    ensure(world_.monitor != nullptr, "a group is joined inside run_rank");
    static int groups_joined = 0;
    const std::string name = fmt::format("group{}", groups_joined++);
    begin_collective();
    transport_ = make_store_group(world_, name);
    if (device.is_cuda()) transport_ = make_nccl_group(world_, name, device, std::move(transport_));
  }

  int rank() const override { return world_.rank; }
  int size() const override { return world_.size; }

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
    world_.monitor->record([&](Activity& activity) { ++activity.sends[to]; });
    return transport_->send(tensor, to);
  }

  Wait receive(const at::Tensor& tensor, int from) override {
    check_transfer(tensor, from);
    world_.monitor->record([&](Activity& activity) { ++activity.receives[from]; });
    return transport_->receive(tensor, from);
  }

  std::vector<std::string> all_gather_text(const std::string& message) override {
    if (!transport_) return {message};
    begin_collective();
    return transport_->all_gather_text(message);
  }

 private:
  void begin_collective() const {
    world_.monitor->record([](Activity& activity) { ++activity.collectives; });
  }

  void check(const at::Tensor& tensor) const {
    ensure(tensor.is_contiguous() && tensor.device().type() == device_.type(),
           "a group's tensors are contiguous and on its device");
  }

  void check_transfer(const at::Tensor& tensor, int peer) const {
    check(tensor);
    ensure(pairs_.contains(std::minmax(world_.rank, peer)), "Group::connect comes before send and receive");
  }

  World world_;
  at::Device device_;
  std::set<std::pair<int, int>> pairs_;
  std::unique_ptr<Group> transport_;
};

}  // namespace

std::unique_ptr<Group> join_group(const World& world, at::Device device) {
  return std::make_unique<CheckedGroup>(world, device);
}

}  // namespace finetune
