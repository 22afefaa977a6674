#include <cerrno>
#include <csignal>
#include <cstdio>
#include <new>
#include <system_error>

#include "base/error.h"
#include "commands.h"

namespace finetune {
namespace {

int run(const Options& options) {
  switch (options.command) {
    case Command::Train:
      return run_train(options);
    case Command::Validate:
      return run_validate(options);
    case Command::Preview:
      return run_preview(options);
    case Command::Evaluate:
      return run_evaluate(options);
    case Command::Predict:
      return run_predict(options);
    case Command::Export:
      return run_export(options);
    case Command::Sweep:
      return run_sweep(options);
    case Command::Download:
      return run_download(options);
    case Command::Doctor:
      return run_doctor(options);
  }
  throw std::logic_error("a command has no function");
}

int report(ExitCode code, std::string_view message) {
  log::write(log::Level::Error, message);
  return static_cast<int>(code);
}

// A reader that has seen enough, such as `head`, is no error to speak of.
int report_failed_output(int error) {
  if (error == EPIPE) return 128 + SIGPIPE;
  return report(ExitCode::MachineFailed, "cannot write to standard output: " + std::generic_category().message(error));
}

int run_and_report(const std::vector<std::string>& arguments) {
  try {
    const std::optional<Options> options = parse_options(arguments);
    const int code = options ? run(*options) : 0;
    const bool written = std::fflush(stdout) == 0 && std::ferror(stdout) == 0;
    return written || code != 0 ? code : report_failed_output(errno);
  } catch (const Error& error) {
    return report(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    return report(ExitCode::MachineFailed, "out of memory on the host. Close other programs, or run fewer ranks.");
  } catch (const std::system_error& error) {
    if (std::ferror(stdout) != 0) return report_failed_output(error.code().value());
    return report(ExitCode::MachineFailed, error.what());
  } catch (const std::exception& error) {
    return report(ExitCode::Bug, fmt::format("{}\nThis is a bug in finetune, not in your files.", error.what()));
  }
}

}  // namespace
}  // namespace finetune

int main(int argc, char** argv) {
  std::signal(SIGPIPE, SIG_IGN);  // a closed socket or log must not end a run
  return finetune::run_and_report({argv, argv + argc});
}
