#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cmath>

#include "base/process.h"
#include "base/stopwatch.h"
#include "base/strings.h"
#include "objective/rewards.h"

namespace finetune {
namespace {

constexpr size_t kLongestRewardLine = 4096;
constexpr int kPollMilliseconds = 100;

// A subshell waits for the end of descriptor 3, and then kills the process group. So not even SIGKILL of this process
// leaves the command behind.
constexpr const char* kGuardedCommand =
    R"((read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec 3<&- /bin/sh -c "$1")";

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0)
      throw MachineError("--reward_command: cannot make a pipe. Raise `ulimit -n`.");
    reader = Descriptor(ends[0]);
    writer = Descriptor(ends[1]);
  }

  Descriptor reader;
  Descriptor writer;
};

[[noreturn]] void reject_reply(const std::string& what, std::string_view given) {
  throw InputError("the reward command {}.\n  The line that it was given: {}{}", what,
                   printable(utf8_prefix(given, 500)), given.size() > 500 ? "..." : "");
}

double parse_reward(std::string_view line, std::string_view given) {
  std::string_view text = trim(line);
  if (text == "null") return NAN;
  if (text.starts_with('+')) text.remove_prefix(1);
  if (const auto reward = spelled_number<double>(text); reward && std::isfinite(*reward)) return *reward;
  reject_reply(
      fmt::format(
          "wrote `{}`, which is not a finite number. Write null to abstain, and anything else to standard error",
          printable(utf8_prefix(line, 200))),
      given);
}

class CommandProcess {
 public:
  explicit CommandProcess(RewardCommandConfig settings) : settings_(std::move(settings)) {
    Pipe input;
    Pipe output;
    Pipe lifeline;
    // Python buffers its output when it writes to a pipe, which would hold the rewards back.
    const Variables unbuffered = {{"PYTHONUNBUFFERED", environment("PYTHONUNBUFFERED").value_or("1")}};
    process_.emplace(Process::Options{.program = "/bin/sh",
                                      .arguments = {"sh", "-c", kGuardedCommand, "sh", settings_.command.value()},
                                      .variables = unbuffered,
                                      .descriptors = {{STDIN_FILENO, input.reader.get()},
                                                      {STDOUT_FILENO, output.writer.get()},
                                                      {3, lifeline.reader.get()}},
                                      .isolated = true},
                     "--reward_command needs /bin/sh.");
    to_ = std::move(input.writer);
    from_ = std::move(output.reader);
    lifeline_ = std::move(lifeline.writer);
    for (const int file : {to_.get(), from_.get()}) fcntl(file, F_SETFL, O_NONBLOCK);
  }

  CommandProcess(const CommandProcess&) = delete;
  CommandProcess& operator=(const CommandProcess&) = delete;

  // Closes the command's input, and gives the command a second to exit before it is killed.
  ~CommandProcess() {
    to_ = Descriptor();
    pollfd end{from_.get(), 0, 0};
    poll(&end, 1, 10 * kPollMilliseconds);
    process_.reset();
  }

  // Lines are written while rewards are read, so that neither side waits on a full pipe.
  std::optional<std::vector<double>> score(std::span<const std::string> lines,
                                           const std::function<bool()>& interrupted) {
    const std::string input = join({lines.begin(), lines.end()}, "\n") + "\n";
    std::string_view unsent = input;
    std::vector<double> rewards;
    const auto refuse_extra = [&](std::string_view given) {
      if (received_.empty()) return;
      reject_reply(fmt::format("wrote `{}`, which answers no line. Write one line for each",
                               printable(utf8_prefix(trim(received_), 200))),
                   given);
    };
    receive();
    refuse_extra(lines.front());
    for (Stopwatch silence; rewards.size() < lines.size();) {
      if (interrupted()) return std::nullopt;
      std::array<pollfd, 2> files = {{{from_.get(), POLLIN, 0}, {unsent.empty() ? -1 : to_.get(), POLLOUT, 0}}};
      poll(files.data(), files.size(), kPollMilliseconds);
      if (files[1].revents != 0) {
        const ssize_t size = write(to_.get(), unsent.data(), unsent.size());
        if (size >= 0 || errno == EPIPE) unsent.remove_prefix(size >= 0 ? size : unsent.size());
      }
      const bool alive = receive();
      for (size_t end = 0; rewards.size() < lines.size() && (end = received_.find('\n')) != std::string::npos;) {
        rewards.push_back(parse_reward(std::string_view(received_).substr(0, end), lines[rewards.size()]));
        received_.erase(0, end + 1);
        silence.restart();
      }
      if (rewards.size() == lines.size()) break;
      const std::string& given = lines[rewards.size()];
      if (received_.size() > kLongestRewardLine)
        reject_reply(fmt::format("wrote `{}...` without a line's end", printable(utf8_prefix(received_, 200))), given);
      if (!alive)
        reject_reply("ended without answering. The command must go on reading lines until its input ends", given);
      if (silence.seconds() > settings_.timeout) {
        reject_reply(
            fmt::format("has not answered in {:g} s. Flush its output after each line, or raise --reward_timeout",
                        settings_.timeout),
            given);
      }
    }
    refuse_extra(lines.back());
    return rewards;
  }

 private:
  // Returns false at the end of the command's output.
  bool receive() {
    std::array<char, kLongestRewardLine> block{};
    const ssize_t size = read(from_.get(), block.data(), block.size());
    if (size > 0) received_.append(block.data(), size);
    return size != 0;
  }

  RewardCommandConfig settings_;
  std::optional<Process> process_;
  Descriptor to_;
  Descriptor from_;
  Descriptor lifeline_;  // closing this pipe kills the command's process group
  std::string received_;
};

}  // namespace

RewardCommand start_reward_command(const RewardCommandConfig& settings) {
  return std::bind_front(&CommandProcess::score, std::make_shared<CommandProcess>(settings));
}

}  // namespace finetune
