#include "dist/supervise/rendezvous.h"

#include <c10/util/Logging.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "dist/launch/environment.h"
#include "dist/supervise/socket.h"

namespace finetune {
namespace {

constexpr size_t kChunkBytes = 4 << 20;  // the store refuses values over 8 MiB
constexpr std::chrono::seconds kConnectTimeout{60};
constexpr std::chrono::days kForever{24};  // the most milliseconds that fit an int

std::shared_ptr<c10d::TCPStore> open(const std::string& address, int port, std::optional<int> listener) {
  // Otherwise every rank that loses the store prints a stack trace as a warning.
  if (!environment("TORCH_CPP_LOG_LEVEL")) FLAGS_caffe2_log_level = c10::GLOG_ERROR;
  auto store = std::make_shared<c10d::TCPStore>(address, c10d::TCPStoreOptions{.port = static_cast<uint16_t>(port),
                                                                               .isServer = listener.has_value(),
                                                                               .waitWorkers = false,
                                                                               .timeout = kConnectTimeout,
                                                                               .masterListenFd = listener});
  store->setTimeout(kForever);
  return store;
}

std::vector<uint8_t> to_bytes(std::string_view text) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  return {bytes, bytes + text.size()};
}

std::string_view to_text(const std::vector<uint8_t>& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

constexpr const char* kSupervisorPortKey = "finetune/hub_port";
constexpr double kSupervisorHeadStart = 2;  // its timeout fires first, as it knows who is missing

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Starts rank 0's servers, and returns the supervisor's port.
int host(const World& world, Rendezvous& rendezvous) {
  const MasterAddress& master = world.master;
  if (!own_address(master.address)) {
    log::warning(
        "{} is not an address of this machine, so rank 0 listens on every interface. To listen on one, give its "
        "address as --master_addr.",
        master.address);
  }
  const auto inherited = integer_variable(kListenerVariable);
  Descriptor listener =
      inherited ? Descriptor(*inherited) : listen_for_ranks(master.address, master.agent_store ? 0 : master.port);
  Descriptor store_listener = listen_for_ranks(master.address, 0);
  const int port = local_port(listener);
  const int store_port = local_port(store_listener);
  rendezvous.store_server = std::make_unique<Store>(address_of_rank_0(world), std::move(store_listener));
  rendezvous.supervisor = std::make_unique<Supervisor>(std::move(listener), world, store_port);
  return port;
}

}  // namespace

Store::Store(const std::string& address, int port) : store_(open(address, port, std::nullopt)) {}

// The server closes the descriptor that it is given.
Store::Store(const std::string& address, Descriptor listener)
    : store_(open(address, local_port(listener), fcntl(listener.get(), F_DUPFD_CLOEXEC, 0))) {}

void Store::set(const std::string& key, std::string_view value) { store_->set(key, to_bytes(value)); }

std::optional<std::string> Store::find(const std::string& key) {
  if (!store_->check({key})) return std::nullopt;
  return std::string(to_text(store_->get(key)));
}

// A key for each chunk: the store's own queues can wake a reader with nothing to read.
// A short chunk, which may be empty, ends a message.
void Store::push(const std::string& queue, std::string_view message) {
  for (size_t begin = 0; begin <= message.size(); begin += kChunkBytes) {
    set(fmt::format("{}/{}", queue, pushed_[queue]++), message.substr(begin, kChunkBytes));
  }
}

std::string Store::pop(const std::string& queue) {
  std::string message;
  for (;;) {
    const std::string key = fmt::format("{}/{}", queue, popped_[queue]++);
    const std::vector<uint8_t> chunk = store_->get(key);
    store_->deleteKey(key);
    message += to_text(chunk);
    if (chunk.size() < kChunkBytes) return message;
  }
}

Descriptor listen_for_ranks(const std::string& master_address, int port) {
  return listen_on(own_address(master_address).value_or(""), port, "Choose another --master_port.");
}

std::string address_of_rank_0(const World& world) {
  return world.rank == 0 ? own_address(world.master.address).value_or(kLoopback) : world.master.address;
}

Rendezvous join_rendezvous(const World& world) {
  Rendezvous rendezvous;
  const MasterAddress& master = world.master;
  int port = world.rank == 0 ? host(world, rendezvous) : master.port;

  // torchrun's store outlives its restarts, so the port in it may be stale. Then nobody answers, and it is read again.
  const auto agent = master.agent_store ? std::make_unique<Store>(master.address, master.port) : nullptr;
  if (agent && world.rank == 0) agent->set(kSupervisorPortKey, std::to_string(port));

  const Message hello{.kind = Message::Kind::Hello,
                      .run = master.run,
                      .host = host_name(),
                      .rank = world.rank,
                      .size = world.size,
                      .restart_count = world.restart_count};
  std::string problem = "it has not started";
  for (const Stopwatch waited; waited.seconds() < join_timeout(world) + kSupervisorHeadStart;) {
    if (!rendezvous.connection.open()) {
      if (agent) port = std::stoi(agent->find(kSupervisorPortKey).value_or("0"));
      if (port != 0) rendezvous.connection = Connection(try_connect(address_of_rank_0(world), port, problem));
      rendezvous.connection.send(hello);
      if (rendezvous.connection.open()) problem = "something listens there, but gave no answer of this run";
    }
    for (Message& message : rendezvous.connection.receive(true)) rendezvous.answer = std::move(message);
    if (rendezvous.answer.kind == Message::Kind::Welcome || rendezvous.answer.kind == Message::Kind::End)
      return rendezvous;
    if (!rendezvous.connection.open()) std::this_thread::sleep_for(kTick);
  }
  throw MachineError(
      "cannot reach rank 0 at {}, port {}, within {:g} s: {}. Check --master_addr, --master_port and the firewall, or "
      "raise --stall_timeout.",
      master.address, master.port, join_timeout(world), problem);
}

}  // namespace finetune
