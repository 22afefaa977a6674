#include "telemetry/listening.h"

#include <httplib.h>

#include "base/error.h"

namespace finetune {

int bind_server(httplib::Server& server, const std::string& address, int port, const char* flag) {
  const auto listener = std::make_shared<int>(-1);
  // The library's default, SO_REUSEPORT, would let two programs share the port unnoticed.
  server.set_socket_options([listener](int socket) {
    const int on = 1;
    setsockopt(*listener = socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  });
  const int bound = port == 0 ? server.bind_to_any_port(address) : server.bind_to_port(address, port) ? port : -1;
  if (bound < 0) {
    throw MachineError(
        "cannot listen on {}:{}: the port is in use, or the address is not this machine's. Choose another {}.", address,
        port, flag);
  }
  listen(*listener, SOMAXCONN);  // the library's backlog is 5, and a client beyond that waits a second
  return bound;
}

}  // namespace finetune
