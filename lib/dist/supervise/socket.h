#pragma once

#include <optional>
#include <string>

#include "base/files.h"

namespace finetune {

constexpr const char* kLoopback = "127.0.0.1";

bool is_loopback(const std::string& address);

// The number of the address, if one of this machine's interfaces has it. A name that leads to loopback gives nothing,
// since on other machines it leads elsewhere.
std::optional<std::string> own_address(const std::string& address);

// An empty address means every interface, and port 0 a free one. A failure is a MachineError that ends with `fix`.
Descriptor listen_on(const std::string& address, int port, const std::string& fix);
int local_port(const Descriptor& socket);

// Neither waits for long. On failure the result is empty, and `problem` says why.
Descriptor try_accept(const Descriptor& listener);
Descriptor try_connect(const std::string& address, int port, std::string& problem);

// Appends what has arrived, without blocking. False once the other end has closed or gone.
bool read_available(const Descriptor& socket, std::string& buffer);

}  // namespace finetune
