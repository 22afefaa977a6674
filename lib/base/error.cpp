#include "base/error.h"

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <new>
#include <system_error>

namespace finetune {

Failure current_failure() {
  const auto of_machine = [](std::string message) {
    return Failure{static_cast<int>(ExitCode::MachineFailed), std::move(message)};
  };
  try {
    throw;
  } catch (const Error& error) {
    return {static_cast<int>(error.code()), error.what()};
  } catch (const std::bad_alloc&) {
    return of_machine("out of memory on the host. Close other programs, or run fewer ranks.");
  } catch (const std::filesystem::filesystem_error& error) {
    return of_machine(
        fmt::format("{}: {}. Check the path and its permissions.", error.path1().string(), error.code().message()));
  } catch (const std::system_error& error) {
    if (std::ferror(stdout) == 0) return of_machine(error.what());
    if (error.code().value() == EPIPE) return {128 + SIGPIPE, ""};  // the reader, such as `head`, has exited
    return of_machine("cannot write to standard output: " + error.code().message());
  } catch (const std::exception& error) {
    return {static_cast<int>(ExitCode::Bug), fmt::format("this is a bug: {}", error.what())};
  }
}

void flush_output() {
  const int error = std::fflush(stdout) != 0 ? errno : EIO;
  if (std::ferror(stdout) != 0) throw std::system_error(error, std::generic_category());
}

}  // namespace finetune
