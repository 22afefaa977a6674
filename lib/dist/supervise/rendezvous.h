#pragma once

#include <memory>

#include "dist/launch/world.h"
#include "dist/supervise/protocol.h"
#include "dist/supervise/store.h"
#include "dist/supervise/supervisor.h"

namespace finetune {

struct Meeting {
  std::unique_ptr<Store> store_server;  // on rank 0
  std::unique_ptr<Hub> hub;             // on rank 0
  Connection connection{Descriptor()};  // to the hub
  Message answer;                       // Welcome or End
};

// On loopback if the master's address is, else on every interface.
Descriptor listen_for_ranks(const std::string& master_address, int port);
std::string address_of_rank_0(const World& world);

// Waits until all ranks have reached the hub, which rank 0 starts. They may come in any order.
Meeting meet(const World& world);

}  // namespace finetune
