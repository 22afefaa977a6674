#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAFunctions.h>

#include <cstdlib>
#include <numeric>
#include <set>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/log.h"
#include "dist/group.h"
#include "dist/monitor.h"
#include "telemetry/nvml.h"
#include "telemetry/socket.h"

namespace finetune {
namespace {

// NCCL's timeout, for a hung GPU or a broken link, comes after that of the supervisor, which can name the rank.
constexpr double kTimeoutMargin = 30;
constexpr double kLongestTimeout = 2e6;  // the milliseconds must fit an int

// NCCL reads its variables once, on first use. A value that the user has set is kept.
void configure_nccl(const World& world, at::Device device, Group& host) {
  const auto set_default = [](const char* name, const std::string& value) { setenv(name, value.c_str(), 0); };
  if (is_loopback(world.master.address)) {
    set_default("NCCL_SOCKET_IFNAME", "lo");
    set_default("NCCL_RAS_ENABLE", "0");  // RAS's fixed port would be shared by runs side by side
  }
  const std::vector<std::string> gpus = host.gather(gpu_uuid(device.index()));
  if (std::set(gpus.begin(), gpus.end()).size() == gpus.size()) return;
  // NCCL refuses two ranks of one host on one GPU, so each poses as a host.
  log::warning(
      "several ranks share one GPU, which is slower than one rank alone. Lower --nproc unless you are testing.");
  set_default("NCCL_HOSTID", fmt::format("finetune-rank-{}", world.rank));
  set_default("NCCL_IB_DISABLE", "1");
}

// Keeps the tensors alive until the wait.
Group::Wait wait_for(c10::intrusive_ptr<c10d::Work> work, std::vector<at::Tensor> tensors) {
  return [work = std::move(work), tensors = std::move(tensors)] { work->wait(); };
}

class NcclGroup final : public Group {
 public:
  NcclGroup(const World& world, const std::string& name, at::Device device, std::unique_ptr<Group> host)
      : Group(world, {world.rank - host->rank(), host->size()}),
        device_(at::kCUDA, device.has_index() ? device.index() : c10::cuda::current_device()),
        timeout_(static_cast<int64_t>(std::min(world.stall_timeout + kTimeoutMargin, kLongestTimeout))),
        host_(std::move(host)) {
    c10::cuda::set_device(device_.index());
    if (size() == world.size) configure_nccl(world, device_, *host_);
    store_ = c10::make_intrusive<c10d::TCPStore>(
        address_of_rank_0(world),
        c10d::TCPStoreOptions{
            .port = static_cast<uint16_t>(world.monitor->store_port()), .waitWorkers = false, .timeout = timeout_});
    const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = timeout_;
    options->group_name = name;
    options->global_ranks_in_group.resize(size());
    std::iota(options->global_ranks_in_group.begin(), options->global_ranks_in_group.end(), world.rank - rank());
    nccl_ = c10::make_intrusive<c10d::ProcessGroupNCCL>(c10::make_intrusive<c10d::PrefixStore>(name, store_), rank(),
                                                        size(), options);
    nccl_->eagerConnectSingleDevice(device_);
  }

  // Shutting down waits for the other ranks. After a failure they may never come, and the process is about to end.
  ~NcclGroup() override {
    if (latest.group == this) latest = {};
    try {
      if (std::uncaught_exceptions() == 0) {
        nccl_->shutdown();
        return;
      }
    } catch (const std::exception& error) {
      log::warning("NCCL did not shut down: {}", error.what());
    }
    nccl_.release();  // the destructor could block too
  }

  void all_reduce(const at::Tensor& tensor) override {
    std::vector tensors{tensor};
    launch([&] { return nccl_->allreduce(tensors); })->wait();
  }

  Wait all_gather(const at::Tensor& whole, const at::Tensor& part) override {
    at::Tensor output = whole;
    at::Tensor input = part;
    return wait_for(launch([&] { return nccl_->_allgather_base(output, input); }), {whole, part});
  }

  // NCCL connects in the first transfer each way, and blocks both hosts meanwhile, so all ranks connect in one order.
  void connect(const std::vector<std::pair<int, int>>& pairs) override {
    const at::Tensor probe = at::zeros({1}, at::device(device_));
    for (const auto& [first, second] : pairs) {
      for (const auto& [from, to] : {std::pair(first, second), std::pair(second, first)}) {
        if (rank() == from) send(probe, to)();
        if (rank() == to) receive(probe, from)();
      }
    }
    c10::cuda::device_synchronize();
  }

  Wait send(const at::Tensor& tensor, int to) override {
    return transfer(tensor, [&](std::vector<at::Tensor>& tensors) { nccl_->send(tensors, to, 0); });
  }

  Wait receive(const at::Tensor& tensor, int from) override {
    return transfer(tensor, [&](std::vector<at::Tensor>& tensors) { nccl_->recv(tensors, from, 0); });
  }

 private:
  using Work = c10::intrusive_ptr<c10d::Work>;
  struct Operation {
    const NcclGroup* group;
    Work work;
  };

  Json exchange(const Json& own) override { return host_->gather(own); }

  // NCCL does not promise that two communicators make progress at the same time. An operation starts behind the current
  // stream, so that stream first waits for what another group began last.
  Work launch(const std::function<Work()>& start) {
    if (latest.work && latest.group != this) latest.work->wait();
    latest = {this, start()};
    return latest.work;
  }

  // Alone, a transfer would get a communicator of its own for each pair of ranks. A coalesced transfer uses the
  // group's communicator and stream.
  Wait transfer(const at::Tensor& tensor, const std::function<void(std::vector<at::Tensor>&)>& start) {
    std::vector tensors{tensor};
    const auto coalesced = [&] {
      nccl_->startCoalescing();
      start(tensors);
      return nccl_->endCoalescing();
    };
    return wait_for(launch(coalesced), {tensor});
  }

  static inline Operation latest{};  // of any group in this process
  at::Device device_;
  std::chrono::seconds timeout_;
  std::unique_ptr<Group> host_;
  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<c10d::ProcessGroupNCCL> nccl_;
};

}  // namespace

std::unique_ptr<Group> make_nccl_group(const World& world, const std::string& name, at::Device device,
                                       std::unique_ptr<Group> host) {
  return std::make_unique<NcclGroup>(world, name, device, std::move(host));
}

}  // namespace finetune
