#include <fcntl.h>
#include <unistd.h>

#include <csignal>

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
    case Command::Serve:
      return run_serve(options);
    case Command::Export:
      return run_export(options);
    case Command::Sweep:
      return run_sweep(options);
    case Command::Download:
      return run_download(options);
    case Command::Init:
      return run_init(options);
    case Command::Compare:
      return run_compare(options);
    case Command::Doctor:
      return run_doctor(options);
  }
  throw std::logic_error("a command has no function");
}

int run_and_report(const std::vector<std::string>& arguments) {
  try {
    const std::optional<Options> options = parse_options(arguments);
    const int code = options ? run(*options) : 0;
    if (code == 0) flush_output();
    return code;
  } catch (const std::exception&) {
    const Failure failure = current_failure();
    if (!failure.message.empty()) log::write(log::Level::Error, failure.message);
    return failure.exit_code;
  }
}

// A closed standard descriptor would be reused for the next file that is opened, which would then receive the log.
void open_standard_descriptors() {
  for (int file = STDIN_FILENO; file <= STDERR_FILENO; ++file) {
    if (fcntl(file, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

}  // namespace
}  // namespace finetune

int main(int argc, char** argv) {
  finetune::open_standard_descriptors();
  std::signal(SIGPIPE, SIG_IGN);  // a closed socket or log must not end a run
  return finetune::run_and_report({argv, argv + argc});
}
