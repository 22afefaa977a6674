#include "dist/launch/worker.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "dist/launch/environment.h"
#include "dist/launch/signals.h"
#include "dist/supervise/protocol.h"

namespace finetune {
namespace {

constexpr int kCannotExecute = 127;

std::vector<std::string> environment_with(const Variables& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!variables.contains(std::string(*entry, std::strcspn(*entry, "=")))) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

std::vector<char*> pointers(std::vector<std::string>& strings) {
  std::vector<char*> result(strings.size() + 1, nullptr);
  std::ranges::transform(strings, result.begin(), [](std::string& text) { return text.data(); });
  return result;
}

// The parent may have threads and a CUDA context, so between fork and exec there are only plain system calls.
pid_t spawn(std::vector<std::string> arguments, std::vector<std::string> entries, const std::vector<int>& inherited) {
  const std::vector<char*> argv = pointers(arguments);
  const std::vector<char*> envp = pointers(entries);
  const pid_t parent = getpid();
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // or the parent's handler could swallow a signal in the child
  const pid_t child = fork();
  const int error = errno;
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(kCannotExecute);
    for (const int signal : kStopSignals) {
      if (std::signal(signal, SIG_DFL) == SIG_IGN) std::signal(signal, SIG_IGN);
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    for (const int descriptor : inherited) fcntl(descriptor, F_SETFD, 0);
    execve("/proc/self/exe", argv.data(), envp.data());
    _exit(kCannotExecute);
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (child < 0) throw MachineError("cannot start a worker: {}. Lower --nproc.", std::strerror(error));
  return child;
}

std::optional<Outcome> read_report(const Descriptor& file) {
  std::string line(std::max<off_t>(lseek(file.get(), 0, SEEK_END), 0), '\0');
  if (pread(file.get(), line.data(), line.size(), 0) < 0) return std::nullopt;
  const auto message = decode(line);
  return message ? std::optional(message->outcome) : std::nullopt;
}

}  // namespace

Worker::Worker(int rank, const std::vector<std::string>& arguments, Variables variables, const Descriptor& listener)
    : rank_(rank), report_(memfd_create("finetune-report", MFD_CLOEXEC)) {
  if (!report_) throw MachineError("cannot start a worker: {}.", std::strerror(errno));
  variables[kReportVariable] = std::to_string(report_.get());
  variables[kListenerVariable] = listener ? std::to_string(listener.get()) : "";
  process_ = spawn(arguments, environment_with(variables), {report_.get(), listener.get()});
}

Worker::~Worker() {
  if (!running()) return;
  kill(process_, SIGKILL);
  waitpid(process_, nullptr, 0);
}

void Worker::signal(int signal) const {
  if (running()) forward_signal(process_, signal);
}

void Worker::poll(double now) {
  int status = 0;
  if (!running() || waitpid(process_, &status, WNOHANG | WUNTRACED | WCONTINUED) <= 0) return;
  stopped_since_ = WIFSTOPPED(status) ? std::optional(now) : std::nullopt;
  if (WIFSTOPPED(status) || WIFCONTINUED(status)) return;
  status_ = status;
  reported_ = read_report(report_);
}

Outcome Worker::outcome() const {
  if (reported_) return *reported_;
  const int status = status_.value_or(0);
  if (WIFSIGNALED(status)) {
    const int signal = WTERMSIG(status);
    // It had no handler yet.
    if (std::ranges::count(kStopSignals, signal) > 0) return stopped_by(signal, rank_);
    return failure(ExitCode::MachineFailed, rank_,
                   fmt::format("rank {} was killed by {}.{}", rank_, signal_name(signal),
                               signal == SIGKILL ? " If nobody sent that, the machine ran out of memory." : ""));
  }
  const int code = WEXITSTATUS(status);
  if (code == 0) return {};
  if (code > exit_code_for_signal(0)) return stopped_by(code - exit_code_for_signal(0), rank_);
  return {.code = code <= static_cast<int>(ExitCode::Diverged) ? code : static_cast<int>(ExitCode::MachineFailed),
          .rank = rank_,
          .message = fmt::format("rank {} exited with code {}.", rank_, code)};
}

}  // namespace finetune
