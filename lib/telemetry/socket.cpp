#include "telemetry/socket.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <memory>

#include "base/error.h"

namespace finetune {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Addresses resolve(const std::string& address, int port, std::string& problem) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status = getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (status != 0) problem = gai_strerror(status);
  return {found, freeaddrinfo};
}

Descriptor try_listen(const std::string& address, int port, std::string& problem) {
  const Addresses addresses = resolve(address, port, problem);
  for (const addrinfo* entry = addresses.get(); entry != nullptr; entry = entry->ai_next) {
    Descriptor listener(socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    const int on = 1;
    const int off = 0;
    setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));  // a restart takes the same port at once
    if (entry->ai_family == AF_INET6) setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
    if (bind(listener.get(), entry->ai_addr, entry->ai_addrlen) == 0 && listen(listener.get(), SOMAXCONN) == 0) {
      return listener;
    }
    problem = std::strerror(errno);
  }
  return Descriptor();
}

}  // namespace

std::string machine_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

bool is_loopback(const std::string& address) {
  in_addr number{};
  if (inet_pton(AF_INET, address.c_str(), &number) == 1) return ntohl(number.s_addr) >> 24 == IN_LOOPBACKNET;
  return address == "localhost" || address == "::1";
}

std::optional<std::string> own_address(const std::string& address) {
  if (is_loopback(address)) return address;
  std::string problem;
  const Addresses addresses = resolve(address, 0, problem);
  for (const int family : {AF_INET, AF_INET6}) {  // IPv4 first: a name's IPv6 address may be link-local
    for (const addrinfo* entry = addresses.get(); entry != nullptr; entry = entry->ai_next) {
      std::array<char, NI_MAXHOST> number{};
      getnameinfo(entry->ai_addr, entry->ai_addrlen, number.data(), number.size(), nullptr, 0, NI_NUMERICHOST);
      if (entry->ai_family == family && !is_loopback(number.data()) && try_listen(number.data(), 0, problem))
        return number.data();
    }
  }
  return std::nullopt;
}

Descriptor listen_on(const std::vector<std::string>& addresses, int port, const char* flag) {
  std::string problem;
  for (const std::string& address : addresses) {
    if (Descriptor listener = try_listen(address, port, problem)) return listener;
  }
  throw MachineError("cannot listen on port {} of {}: {}. Check the address, or choose another {}.", port,
                     addresses.back(), problem, flag);
}

int local_port(const Descriptor& socket) {
  sockaddr_in6 address{};  // the port lies at the same offset in both families
  socklen_t size = sizeof(address);
  ensure(getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size) == 0, "a socket has an address");
  return ntohs(address.sin6_port);
}

Descriptor try_connect(const std::string& address, int port, std::string& problem) {
  const Addresses addresses = resolve(address, port, problem);
  for (const addrinfo* entry = addresses.get(); entry != nullptr; entry = entry->ai_next) {
    Descriptor connection(socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const timeval limit{.tv_sec = 2};
    setsockopt(connection.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
    if (connect(connection.get(), entry->ai_addr, entry->ai_addrlen) == 0) return connection;
    problem = std::strerror(errno == EINPROGRESS ? ETIMEDOUT : errno);
  }
  return Descriptor();
}

}  // namespace finetune
