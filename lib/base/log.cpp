#include "base/log.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <string>

#include "base/strings.h"

namespace finetune::log {
namespace {

constexpr std::string_view kEraseLine = "\r\033[K";
constexpr std::array<std::string_view, 4> kPrefixes = {"", "note: ", "warning: ", "error: "};

std::atomic<Level> lowest_level = Level::Info;
std::mutex terminal_mutex;
std::string status_line;

void emit(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stderr); }

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

void set_level(Level level) { lowest_level = level; }

bool enabled(Level level) { return level >= lowest_level; }

bool interactive() { return isatty(STDERR_FILENO) != 0; }

void write(Level level, std::string_view message) {
  if (!enabled(level)) return;
  const std::lock_guard lock(terminal_mutex);
  emit(fmt::format("{}{}{}\n{}", status_line.empty() ? "" : kEraseLine, kPrefixes.at(static_cast<size_t>(level)),
                   printable(message), status_line));
}

void set_status_line(std::string_view text) {
  if (!enabled(Level::Info)) return;
  const std::lock_guard lock(terminal_mutex);
  status_line = printable(utf8_prefix(text, terminal_columns() - 1));  // a wrapped line could not be erased
  emit(fmt::format("{}{}", kEraseLine, status_line));
}

}  // namespace finetune::log
