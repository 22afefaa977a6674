#include "dist/supervise/rendezvous.h"

#include <unistd.h>

#include <array>

#include "dist/launch/environment.h"
#include "dist/supervise/socket.h"

namespace finetune {
namespace {

constexpr const char* kHubPortKey = "finetune/hub_port";
constexpr double kHubsHeadStart = 2;  // its timeout fires first, as it knows who is missing

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Starts rank 0's servers, and returns the hub's port.
int host(const World& world, Meeting& meeting) {
  const Rendezvous& master = world.master;
  const auto inherited = integer_variable(kListenerVariable);
  Descriptor listener =
      inherited ? Descriptor(*inherited) : listen_for_ranks(master.address, master.agent_store ? 0 : master.port);
  Descriptor store_listener = listen_for_ranks(master.address, 0);
  const int port = local_port(listener);
  const int store_port = local_port(store_listener);
  meeting.store_server = std::make_unique<Store>(address_of_rank_0(world), std::move(store_listener));
  meeting.hub = std::make_unique<Hub>(std::move(listener), world, store_port);
  return port;
}

}  // namespace

Descriptor listen_for_ranks(const std::string& master_address, int port) {
  // Any other address may be a service's name, or resolve to something else here than on the other machines.
  return listen_on(is_loopback(master_address) ? master_address : "", port, "Choose another --master_port.");
}

std::string address_of_rank_0(const World& world) {
  return world.rank == 0 && !is_loopback(world.master.address) ? kLoopback : world.master.address;
}

Meeting meet(const World& world) {
  Meeting meeting;
  const Rendezvous& master = world.master;
  int port = world.rank == 0 ? host(world, meeting) : master.port;

  // torchrun's store outlives its restarts, so the port in it may be stale. Then nobody answers, and it is read again.
  const auto agent = master.agent_store ? std::make_unique<Store>(master.address, master.port) : nullptr;
  if (agent && world.rank == 0) agent->set(kHubPortKey, std::to_string(port));

  const Message hello{.kind = Message::Kind::Hello,
                      .run = master.run,
                      .host = host_name(),
                      .rank = world.rank,
                      .size = world.size,
                      .restart_count = world.restart_count};
  std::string problem = "it has not started";
  for (const Stopwatch waited; waited.seconds() < join_timeout(world) + kHubsHeadStart;) {
    if (!meeting.connection.open()) {
      if (agent) port = std::stoi(agent->find(kHubPortKey).value_or("0"));
      if (port != 0) meeting.connection = Connection(try_connect(address_of_rank_0(world), port, problem));
      meeting.connection.send(hello);
      if (meeting.connection.open()) problem = "something listens there, but gave no answer of this run";
    }
    for (Message& message : meeting.connection.receive(true)) meeting.answer = std::move(message);
    if (meeting.answer.kind == Message::Kind::Welcome || meeting.answer.kind == Message::Kind::End) return meeting;
    if (!meeting.connection.open()) std::this_thread::sleep_for(kTick);
  }
  throw MachineError(
      "cannot reach rank 0 at {}, port {}, within {:g} s: {}. Check --master_addr, --master_port and the firewall, or "
      "raise --stall_timeout.",
      master.address, master.port, join_timeout(world), problem);
}

}  // namespace finetune
