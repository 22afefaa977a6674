#include "base/process.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "base/error.h"

namespace finetune {
namespace {

constexpr int kCannotExecute = 127;
constexpr size_t kChildStackBytes = 256 << 10;

std::vector<std::string> environment_with(const Variables& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!variables.contains(std::string(*entry, std::strcspn(*entry, "=")))) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

// The wheel's launcher (scripts/pack/finetune) puts LibTorch's folders at the start of LD_LIBRARY_PATH, and names them
// in FINETUNE_LIBRARY_PATH. Other programs must not load those libraries in place of their own.
void remove_own_libraries(std::vector<std::string>& entries) {
  const char* folders = std::getenv("FINETUNE_LIBRARY_PATH");
  if (folders == nullptr) return;
  const std::string name = "LD_LIBRARY_PATH=";
  const std::string own = name + folders;
  std::erase(entries, fmt::format("FINETUNE_LIBRARY_PATH={}", folders));
  std::erase(entries, own);
  for (std::string& entry : entries) {
    if (entry.starts_with(own + ':')) entry.replace(0, own.size() + 1, name);
  }
}

std::vector<char*> null_terminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

struct ChildStart {
  const Process::Options& options;
  std::vector<char*> argv;
  std::vector<char*> envp;
  pid_t parent = getpid();
  sigset_t signal_mask{};
  int error = 0;  // errno, written by a child that cannot execute the program
};

// Runs in the parent's memory until execve, so it makes only plain system calls.
int execute_child(void* state) {
  ChildStart& start = *static_cast<ChildStart*>(state);
  const Process::Options& options = start.options;
  if (options.isolated) {
    setsid();
  } else {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != start.parent) _exit(kCannotExecute);
  }
  for (int signal = 1; signal < NSIG; ++signal) {
    if (std::signal(signal, SIG_DFL) == SIG_IGN && !options.isolated) std::signal(signal, SIG_IGN);
  }
  sigprocmask(SIG_SETMASK, &start.signal_mask, nullptr);
  int highest = STDERR_FILENO;
  for (const auto& [in_child, in_parent] : options.descriptors) {
    dup2(in_parent, in_child);
    fcntl(in_child, F_SETFD, 0);  // dup2 leaves close-on-exec set when the numbers are equal
    highest = std::max(highest, in_child);
  }
  if (options.isolated) closefrom(highest + 1);
  execve(options.program.c_str(), start.argv.data(), start.envp.data());
  start.error = errno;
  _exit(kCannotExecute);
}

}  // namespace

// posix_spawn cannot tie a child's life to its parent's, and fork would copy the page tables of a loaded model. This is
// the clone that posix_spawn makes: the calling thread sleeps until the child has called execve.
Process::Process(Options options, std::string_view fix) : isolated_(options.isolated) {
  std::signal(SIGCHLD, SIG_DFL);  // an ignored SIGCHLD would discard the child's status
  std::vector<std::string> entries = environment_with(options.variables);
  if (options.program != "/proc/self/exe") remove_own_libraries(entries);
  ChildStart start{options, null_terminated(options.arguments), null_terminated(entries)};
  std::vector<char> stack(kChildStackBytes);
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &start.signal_mask);  // the parent's handlers must not run in the child
  id_ = clone(execute_child, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK | SIGCHLD, &start);
  const int error = id_ < 0 ? errno : start.error;
  pthread_sigmask(SIG_SETMASK, &start.signal_mask, nullptr);
  if (error == 0) return;
  if (id_ > 0) wait();
  throw MachineError("cannot start {}: {}. {}", options.arguments.at(0), std::strerror(error), fix);
}

Process::~Process() {
  if (status_) return;
  kill(isolated_ ? -id_ : id_, SIGKILL);
  wait();
}

int Process::wait() {
  if (!status_) {
    int status = 0;
    TEMP_FAILURE_RETRY(waitpid(id_, &status, 0));
    status_ = status;
  }
  return *status_;
}

std::optional<int> Process::poll() {
  int status = 0;
  if (status_ || waitpid(id_, &status, WNOHANG | WUNTRACED | WCONTINUED) <= 0) return std::nullopt;
  if (!WIFSTOPPED(status) && !WIFCONTINUED(status)) status_ = status;
  return status;
}

std::optional<std::string> run_in_copy(const std::function<std::string()>& work, unsigned seconds, int64_t bytes) {
  std::signal(SIGCHLD, SIG_DFL);
  const Descriptor result(memfd_create("result", MFD_CLOEXEC));
  const rlim_t most_bytes = (std::stoull(read_file("/proc/self/statm")) * getpagesize()) + bytes;
  const pid_t child = result ? fork() : -1;
  if (child < 0) throw MachineError("cannot start a process: {}. Free some memory.", std::strerror(errno));
  if (child == 0) {
    dup2(result.get(), STDOUT_FILENO);
    closefrom(STDERR_FILENO);  // a socket that stayed open here would keep its client waiting
    prctl(PR_SET_DUMPABLE, 0);
    const rlimit memory{most_bytes, most_bytes};
    setrlimit(RLIMIT_AS, &memory);
    sigset_t none{};
    sigprocmask(SIG_SETMASK, &none, nullptr);
    std::signal(SIGALRM, SIG_DFL);
    alarm(seconds);
    try {
      const std::string text = work();
      _exit(write(STDOUT_FILENO, text.data(), text.size()) == std::ssize(text) ? 0 : 1);
    } catch (...) {
      _exit(1);
    }
  }
  int status = 1;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  return status == 0 ? std::optional(read_file(fmt::format("/proc/self/fd/{}", result.get()))) : std::nullopt;
}

}  // namespace finetune
