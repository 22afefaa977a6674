#include "telemetry/http_listener.h"

#include <fcntl.h>
#include <microhttpd.h>
#include <poll.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <thread>

#include "base/error.h"
#include "base/stopwatch.h"
#include "base/strings.h"
#include "telemetry/socket.h"

namespace finetune {
namespace {

std::optional<std::string> connection_value(MHD_Connection* connection, MHD_ValueKind kind, const char* name) {
  const char* value = MHD_lookup_connection_value(connection, kind, name);
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

std::string url_decoded(std::string_view encoded) {
  std::string text(encoded);
  std::ranges::replace(text, '+', ' ');
  text.resize(MHD_http_unescape(text.data()));
  return text;
}

// libmicrohttpd's reader refuses a bare `=` or line break in a value, which `curl -d` sends as it is.
HttpRequest::Form read_url_encoded(std::string_view body, size_t most_fields) {
  HttpRequest::Form form;
  while (!body.empty() && form.size() <= most_fields) {
    const std::string_view field = body.substr(0, body.find('&'));
    const std::string_view name = field.substr(0, field.find('='));
    if (!name.empty()) form[url_decoded(name)] = url_decoded(field.substr(std::min(name.size() + 1, field.size())));
    body.remove_prefix(std::min(field.size() + 1, body.size()));
  }
  return form;
}

HttpRequest::Form read_multipart(MHD_Connection* connection, std::string_view body, size_t most_fields) {
  constexpr size_t kBufferBytes = 4096;  // which holds a part's header
  struct Reading {
    HttpRequest::Form form;
    size_t most_fields;
  } reading{{}, most_fields};
  const auto add = [](void* state, MHD_ValueKind, const char* name, const char*, const char*, const char*,
                      const char* data, uint64_t offset, size_t size) {
    auto& [form, most] = *static_cast<Reading*>(state);
    if (name == nullptr) return MHD_NO;
    form[name].replace(offset, std::string::npos, std::string_view(data, size));
    return form.size() <= most ? MHD_YES : MHD_NO;
  };
  MHD_PostProcessor* reader = MHD_create_post_processor(connection, kBufferBytes, add, &reading);
  const bool read = reader != nullptr && MHD_post_process(reader, body.data(), body.size()) == MHD_YES;
  const bool ended = MHD_destroy_post_processor(reader) == MHD_YES;
  if ((read && ended) || reading.form.size() > most_fields) return std::move(reading.form);
  throw Refusal(400, "the body is not a multipart form. Check its boundary, and give each part a name.");
}

constexpr size_t kConnectionBytes = 64 << 10;  // libmicrohttpd's buffers, which bound the request line and the headers
constexpr size_t kConnectionStackBytes = 512 << 10;
constexpr size_t kStreamBlockBytes = 16 << 10;
constexpr unsigned kSilenceSeconds = 10;  // of a client that should be sending or reading
constexpr double kUploadSeconds = 60;
constexpr double kStoppingSeconds = 10;
// Most clients read a refusal only once they have sent their body, so this much of a refused body is read and dropped.
constexpr uint64_t kMostDroppedBytes = 64 << 20;

// Suspends a connection's timeout while the client waits for the server.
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

std::optional<std::string> HttpRequest::header(const char* name) const {
  return connection_value(connection_, MHD_HEADER_KIND, name);
}

std::optional<std::string> HttpRequest::parameter(const char* name) const {
  return connection_value(connection_, MHD_GET_ARGUMENT_KIND, name);
}

bool HttpRequest::has_type(std::string_view content_type) const {
  return ascii_lower(header("Content-Type").value_or("")).starts_with(content_type);
}

HttpRequest::Form HttpRequest::form(size_t most_fields) const {
  Form form = has_type("multipart/form-data") ? read_multipart(connection_, body, most_fields)
                                              : read_url_encoded(body, most_fields);
  if (form.size() > most_fields) throw Refusal(413, fmt::format("a form may have {} fields. Send fewer.", most_fields));
  return form;
}

bool HttpRequest::client_has_left() const {
  pollfd client{MHD_get_connection_info(connection_, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd, POLLRDHUP, 0};
  return poll(&client, 1, /*timeout=*/0) > 0;
}

// A buffer whose memory returns to the system when the buffer is destroyed. malloc would keep each thread's largest
// block in that thread's arena.
class MappedBytes {
 public:
  MappedBytes() = default;
  MappedBytes(const MappedBytes&) = delete;
  MappedBytes& operator=(const MappedBytes&) = delete;
  ~MappedBytes() { clear(); }

  std::string_view view() const { return {data_, size_}; }

  void append(std::string_view more) {
    if (size_ + more.size() > capacity_) {
      const size_t capacity = std::bit_ceil(size_ + more.size());
      void* pages = data_ == nullptr
                        ? mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                        : mremap(data_, capacity_, capacity, MREMAP_MAYMOVE);
      if (pages == MAP_FAILED) throw std::bad_alloc();
      data_ = static_cast<char*>(pages);
      capacity_ = capacity;
    }
    size_ += more.copy(data_ + size_, more.size());
  }

  void clear() {
    if (data_ != nullptr) munmap(std::exchange(data_, nullptr), capacity_);
    size_ = capacity_ = 0;
  }

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

// One request and its response. libmicrohttpd calls `advance` once for the headers, for each piece of the body, and at
// its end.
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

  static ssize_t send(void* state, uint64_t /*position*/, char* buffer, size_t capacity) try {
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
    const size_t count = piece.text.copy(buffer, capacity, exchange.sent_);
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
  uint64_t declared_;  // bytes of the body, like the next two
  uint64_t received_ = 0;
  size_t reserved_ = 0;
  std::exception_ptr failure_;
  bool answering_ = false;
  HttpResponse response_;
  BodyPiece piece_;
  size_t sent_ = 0;  // bytes of piece_
};

HttpListener::HttpListener(const std::string& address, int port, const char* flag, const Limits& limits)
    : limits_(limits), socket_(listen_on({address}, port, flag)), port_(local_port(socket_)) {}

HttpListener::~HttpListener() {
  for (const Stopwatch stopping; answering_ > 0 && stopping.seconds() < kStoppingSeconds;)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
}

void HttpListener::start(HttpHandler& handler) {
  handler_ = &handler;
  const int socket = fcntl(socket_.get(), F_DUPFD_CLOEXEC, 0);  // libmicrohttpd closes this copy
  if (socket < 0) throw MachineError("cannot answer on port {}. Raise `ulimit -n`.", port_);
  daemon_ = MHD_start_daemon(MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION | MHD_USE_ITC, 0, nullptr,
                             nullptr,                                                                  //
                             &Exchange::advance, this,                                                 //
                             MHD_OPTION_NOTIFY_COMPLETED, &Exchange::end, nullptr,                     //
                             MHD_OPTION_LISTEN_SOCKET, socket,                                         //
                             MHD_OPTION_CONNECTION_LIMIT, static_cast<unsigned>(limits_.connections),  //
                             MHD_OPTION_CONNECTION_MEMORY_LIMIT, kConnectionBytes,                     //
                             MHD_OPTION_CONNECTION_TIMEOUT, kSilenceSeconds,                           //
                             MHD_OPTION_THREAD_STACK_SIZE, kConnectionStackBytes, MHD_OPTION_END);
  if (daemon_ == nullptr)
    throw MachineError("cannot start a thread to answer on port {}. Raise `ulimit -u` or `ulimit -d`.", port_);
}

}  // namespace finetune
