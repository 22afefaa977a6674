#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"

// TCP sockets, for the HTTP listener and for the ranks.
namespace finetune {

constexpr const char* kLoopback = "127.0.0.1";

std::string machine_name();
bool is_loopback(const std::string& address);

// The numeric form of `address`, if one of this machine's interfaces has it. A host name that resolves to loopback
// gives nothing, since other machines resolve the name differently.
std::optional<std::string> own_address(const std::string& address);

// Listens on the first of `addresses` that can be bound; port 0 is any free port. A failure is a MachineError that
// asks for another value of `flag`.
Descriptor listen_on(const std::vector<std::string>& addresses, int port, const char* flag);
int local_port(const Descriptor& socket);

// Waits two seconds at most. On failure the result is empty, and `problem` says why.
Descriptor try_connect(const std::string& address, int port, std::string& problem);

}  // namespace finetune
