#include "telemetry/http_listener.h"

#include <microhttpd.h>
#include <netdb.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <thread>

#include "base/error.h"
#include "base/stopwatch.h"
#include "base/strings.h"
#include "telemetry/mapped_bytes.h"

namespace finetune {
namespace {

constexpr size_t kConnectionBytes = 64 << 10;  // the library's buffers, which bound the request line and the headers
constexpr size_t kConnectionStackBytes = 512 << 10;
constexpr size_t kStreamBlockBytes = 16 << 10;
constexpr unsigned kSilenceSeconds = 10;  // of a client that should be sending or reading
constexpr double kUploadSeconds = 60;
constexpr double kStoppingSeconds = 10;
// Most clients read a refusal only once they have sent their body, so that much of it is read and dropped.
constexpr uint64_t kMostDroppedBytes = 64 << 20;

int listen_on(const std::string& address, int port, const char* flag) {
  const addrinfo wanted{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(address.c_str(), std::to_string(port).c_str(), &wanted, &found) != 0) found = nullptr;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> candidates(found, freeaddrinfo);
  for (const addrinfo* one = found; one != nullptr; one = one->ai_next) {
    const int listener = socket(one->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener < 0) continue;
    const int on = 1;
    const int off = 0;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    if (one->ai_family == AF_INET6) setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
    if (bind(listener, one->ai_addr, one->ai_addrlen) == 0 && listen(listener, SOMAXCONN) == 0) return listener;
    close(listener);
  }
  throw MachineError(
      "cannot listen on {}:{}: the port is in use, or the address is not this machine's. Choose another {}.", address,
      port, flag);
}

int port_of(int socket) {
  sockaddr_in6 address{};  // IPv4's has its port at the same place
  socklen_t size = sizeof(address);
  getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

// While it lives, the client waits for the server, and so is not dropped for its silence.
class ServersTurn {
 public:
  explicit ServersTurn(MHD_Connection* connection) : connection_(connection) { allow(0); }
  ServersTurn(const ServersTurn&) = delete;
  ServersTurn& operator=(const ServersTurn&) = delete;
  ~ServersTurn() { allow(kSilenceSeconds); }

 private:
  void allow(unsigned seconds) { MHD_set_connection_option(connection_, MHD_CONNECTION_OPTION_TIMEOUT, seconds); }

  MHD_Connection* connection_;
};

}  // namespace

// One request and its response. The library calls once for the headers, for each piece of the body, and at its end.
class HttpListener::Exchange {
 public:
  static MHD_Result advance(void* listener, MHD_Connection* connection, const char* path, const char* method,
                            const char* /*version*/, const char* data, size_t* size, void** state) try {
    if (*state == nullptr) {
      auto* exchange = new Exchange(*static_cast<HttpListener*>(listener), connection, method, path);
      *state = exchange;
      return exchange->begin();
    }
    auto* exchange = static_cast<Exchange*>(*state);
    return *size == 0 ? exchange->respond() : exchange->receive({data, std::exchange(*size, 0)});
  } catch (const std::exception&) {
    return MHD_NO;  // not even a refusal could be made, so the connection is closed
  }

  static void end(void* /*unused*/, MHD_Connection* /*connection*/, void** state, MHD_RequestTerminationCode /*why*/) {
    delete static_cast<Exchange*>(std::exchange(*state, nullptr));
  }

  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange() {
    drop_body();
    if (answering_) --listener_.answering_;
  }

 private:
  Exchange(HttpListener& listener, MHD_Connection* connection, const char* method, const char* path)
      : listener_(listener),
        connection_(connection),
        request_(connection, method, path),
        declared_(std::strtoull(request_.header("Content-Length").value_or("").c_str(), nullptr, 10)) {}

  // Keeps the first failure.
  void attempt(const std::function<void()>& work) try {
    if (!failure_) work();
  } catch (const std::exception&) {
    failure_ = std::current_exception();
    drop_body();
  }

  void check_size(uint64_t bytes) const {
    const size_t most = listener_.limits_.body_bytes;
    if (bytes > most)
      throw Refusal(413, fmt::format("the body may have {}. Send less.", format_bytes(static_cast<int64_t>(most))));
  }

  MHD_Result begin() {
    attempt([&] {
      listener_.handler_->screen(request_);
      check_size(declared_);
      if (ascii_lower(request_.header("Content-Encoding").value_or("identity")) != "identity")
        throw Refusal(415, "the body has a Content-Encoding. Send it uncompressed.");
    });
    return failure_ && (request_.header("Expect") || declared_ > kMostDroppedBytes) ? respond() : MHD_YES;
  }

  MHD_Result receive(std::string_view piece) {
    received_ += piece.size();
    attempt([&] {
      check_size(received_);
      if (received_ > kSmallBodyBytes && reserved_ == 0) reserve_large_body();
      body_.append(piece);
    });
    return received_ <= kMostDroppedBytes && age_.seconds() <= kUploadSeconds ? MHD_YES : MHD_NO;
  }

  void reserve_large_body() {
    reserved_ = declared_ >= received_ ? declared_ : listener_.limits_.body_bytes;
    if (listener_.large_bodies_bytes_.fetch_add(reserved_) + reserved_ > listener_.limits_.large_bodies_bytes)
      throw Refusal(429, "the server holds too many large requests. Try again later.", {}, "rate_limit_exceeded");
  }

  void drop_body() {
    request_.body = {};
    body_.clear();
    listener_.large_bodies_bytes_ -= std::exchange(reserved_, 0);
  }

  MHD_Result respond() {
    if (!std::exchange(answering_, true)) ++listener_.answering_;
    const ServersTurn turn(connection_);
    request_.body = body_.view();
    attempt([&] { response_ = listener_.handler_->answer(request_); });
    drop_body();
    if (failure_) response_ = listener_.handler_->refuse(request_, failure_);

    std::string& body = response_.body;
    const std::unique_ptr<MHD_Response, void (*)(MHD_Response*)> response(
        response_.stream ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, kStreamBlockBytes, send, this, nullptr)
                         : MHD_create_response_from_buffer(body.size(), body.data(), MHD_RESPMEM_MUST_COPY),
        MHD_destroy_response);
    if (!response) return MHD_NO;
    response_.headers.emplace_back("Connection", "close");  // an idle connection would hold a thread
    if (!response_.content_type.empty()) response_.headers.emplace_back("Content-Type", response_.content_type);
    for (const auto& [name, value] : response_.headers)
      MHD_add_response_header(response.get(), name.c_str(), value.c_str());
    return MHD_queue_response(connection_, response_.status, response.get());
  }

  static ssize_t send(void* state, uint64_t /*position*/, char* buffer, size_t room) try {
    Exchange& exchange = *static_cast<Exchange*>(state);
    const ServersTurn turn(exchange.connection_);
    BodyPiece& piece = exchange.piece_;
    while (exchange.sent_ == piece.text.size()) {
      if (piece.then == BodyPiece::Then::End) return MHD_CONTENT_READER_END_OF_STREAM;
      if (piece.then == BodyPiece::Then::Abort || exchange.request_.client_has_left())
        return MHD_CONTENT_READER_END_WITH_ERROR;
      piece = exchange.response_.stream();
      exchange.sent_ = 0;
    }
    const size_t count = piece.text.copy(buffer, room, exchange.sent_);
    exchange.sent_ += count;
    return static_cast<ssize_t>(count);
  } catch (const std::exception&) {
    return MHD_CONTENT_READER_END_WITH_ERROR;
  }

  HttpListener& listener_;
  MHD_Connection* connection_;
  Stopwatch age_;
  HttpRequest request_;
  MappedBytes body_;
  uint64_t declared_;  // this and the next two in bytes of the body
  uint64_t received_ = 0;
  size_t reserved_ = 0;
  std::exception_ptr failure_;
  bool answering_ = false;
  HttpResponse response_;
  BodyPiece piece_;
  size_t sent_ = 0;  // of that piece
};

HttpListener::HttpListener(const std::string& address, int port, const char* flag, const Limits& limits)
    : limits_(limits), socket_(listen_on(address, port, flag)), port_(port_of(socket_)) {}

HttpListener::~HttpListener() {
  if (daemon_ != nullptr) {
    for (const Stopwatch stopping; answering_ > 0 && stopping.seconds() < kStoppingSeconds;)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    MHD_stop_daemon(daemon_);  // which closes the socket
  } else {
    close(socket_);
  }
}

void HttpListener::start(HttpHandler& handler) {
  handler_ = &handler;
  daemon_ = MHD_start_daemon(MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION | MHD_USE_ITC, 0, nullptr,
                             nullptr,                                                                  //
                             &Exchange::advance, this,                                                 //
                             MHD_OPTION_NOTIFY_COMPLETED, &Exchange::end, nullptr,                     //
                             MHD_OPTION_LISTEN_SOCKET, socket_,                                        //
                             MHD_OPTION_CONNECTION_LIMIT, static_cast<unsigned>(limits_.connections),  //
                             MHD_OPTION_CONNECTION_MEMORY_LIMIT, kConnectionBytes,                     //
                             MHD_OPTION_CONNECTION_TIMEOUT, kSilenceSeconds,                           //
                             MHD_OPTION_THREAD_STACK_SIZE, kConnectionStackBytes, MHD_OPTION_END);
  if (daemon_ == nullptr)
    throw MachineError("cannot start a thread to answer on port {}. Raise `ulimit -u` or `ulimit -d`.", port_);
}

}  // namespace finetune
