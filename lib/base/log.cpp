#include "base/log.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>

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

Level set_level(Level level) { return lowest_level.exchange(level); }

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

namespace finetune {

ProgressBar::ProgressBar(std::string label, int64_t total, int64_t done)
    : label_(std::move(label)), total_(std::max<int64_t>(total, 1)), done_at_start_(done) {}

ProgressBar::~ProgressBar() {
  if (log::interactive()) log::set_status_line("");
}

void ProgressBar::update(int64_t done, std::string_view detail) {
  const bool finished = done >= total_;
  if (!finished && since_shown_.seconds() < (log::interactive() ? 0.1 : 5.0)) return;
  since_shown_.restart();

  const double elapsed = since_start_.seconds();
  const double pace = elapsed / static_cast<double>(std::max<int64_t>(done - done_at_start_, 1));
  const std::string time = finished ? "in " + format_duration(elapsed)
                                    : format_duration(pace * static_cast<double>(total_ - done)) + " left";
  const int64_t percent = std::clamp<int64_t>(100 * done / total_, 0, 100);
  const std::string state = fmt::format("{:3}%  {}{}{}", percent, detail, detail.empty() ? "" : "  ", time);
  if (log::interactive() && !finished) {
    log::set_status_line(fmt::format("{} [{:<10}] {}", label_, std::string(percent / 10, '#'), state));
    return;
  }
  if (log::interactive()) log::set_status_line("");
  log::info("{} {}", label_, state);
}

}  // namespace finetune
