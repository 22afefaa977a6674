#pragma once

#include <fmt/format.h>

#include <string_view>
#include <utility>

// Messages go to standard error, with control characters made visible. All of it is thread-safe.
namespace finetune::log {

enum class Level { Info, Note, Warning, Error };

// Drops messages below the level. Ranks other than the first keep only errors.
void set_level(Level level);
bool enabled(Level level);
void write(Level level, std::string_view message);

// Whether standard error is a terminal.
bool interactive();
// Redraws the terminal's last line, which stays below later messages. An empty text removes it.
void set_status_line(std::string_view text);

template <typename... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::Info, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void note(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::Note, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::Warning, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace finetune::log
