#include "dist/supervise/store.h"

#include <c10/util/Logging.h>
#include <fcntl.h>
#include <fmt/format.h>

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/strings.h"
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

}  // namespace finetune
