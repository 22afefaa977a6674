// Preloaded, it kills the process in the middle of a save: after half of the first write to a file whose name holds
// $KILL_IN, the $KILL_AT-th time that such a file is written.

#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" ssize_t write(int descriptor, const void* bytes, size_t count) {
  static long files = 0;
  std::error_code unknown;
  const std::string path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), unknown);
  const bool starts_one = path.find(std::getenv("KILL_IN")) != std::string::npos && lseek(descriptor, 0, SEEK_CUR) == 0;
  const bool dies = starts_one && ++files == std::strtol(std::getenv("KILL_AT"), nullptr, 10);
  const ssize_t written = syscall(SYS_write, descriptor, bytes, dies ? count / 2 : count);
  if (dies) raise(SIGKILL);
  return written;
}
