#pragma once

#include <string>

namespace httplib {
class Server;
}

namespace finetune {

// Gives the port, of which 0 takes a free one. A failure is a MachineError that suggests another `flag`.
int bind_server(httplib::Server& server, const std::string& address, int port, const char* flag);

}  // namespace finetune
