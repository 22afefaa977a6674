#include "objective/reward_command.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <cmath>
#include <csignal>

#include "base/error.h"
#include "base/stopwatch.h"
#include "base/strings.h"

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

}  // namespace

RewardCommand::RewardCommand(RewardCommandConfig settings) : settings_(std::move(settings)) {
  Pipe input;
  Pipe output;
  Pipe lifeline;
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, input.reader.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, output.writer.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, lifeline.reader.get(), 3);
  posix_spawn_file_actions_addclosefrom_np(&files, 4);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF);
  // Python would else hold its answers back, as it does when it writes to a pipe.
  setenv("PYTHONUNBUFFERED", "1", /*overwrite=*/0);
  std::array<std::string, 5> words = {"sh", "-c", kGuardedCommand, "sh", settings_.command.value()};
  std::array<char*, 6> arguments{};
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  const int error = posix_spawn(&group_, "/bin/sh", &files, &attributes, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  posix_spawnattr_destroy(&attributes);
  if (error != 0)
    throw MachineError("--reward_command: cannot start /bin/sh: {}.", std::generic_category().message(error));
  to_ = std::move(input.writer);
  from_ = std::move(output.reader);
  lifeline_ = std::move(lifeline.writer);
  for (const int file : {to_.get(), from_.get()}) fcntl(file, F_SETFL, O_NONBLOCK);
}

// It has a moment to end by itself, at the end of its input.
RewardCommand::~RewardCommand() {
  to_ = Descriptor();
  pollfd end{from_.get(), 0, 0};
  poll(&end, 1, 10 * kPollMilliseconds);
  kill(-group_, SIGKILL);
  waitpid(group_, nullptr, 0);
}

void RewardCommand::fail(const std::string& what, std::string_view given) {
  throw InputError("the reward command {}.\n  The line that it was given: {}{}", what,
                   printable(utf8_prefix(given, 500)), given.size() > 500 ? "..." : "");
}

double RewardCommand::parse(std::string_view line, std::string_view given) {
  std::string_view text = trim(line);
  if (text == "null") return NAN;
  if (text.starts_with('+')) text.remove_prefix(1);
  double reward = NAN;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), reward);
  if (error == std::errc() && end == text.end() && std::isfinite(reward)) return reward;
  fail(fmt::format(
           "wrote `{}`, which is not a finite number. Write null to abstain, and anything else to standard error",
           printable(utf8_prefix(line, 200))),
       given);
}

// False at the end of its output.
bool RewardCommand::receive() {
  std::array<char, kLongestRewardLine> block{};
  const ssize_t size = read(from_.get(), block.data(), block.size());
  if (size > 0) received_.append(block.data(), size);
  return size != 0;
}

// Lines are written while rewards are read, so that neither side waits on a full pipe.
std::optional<std::vector<double>> RewardCommand::score(std::span<const std::string> lines,
                                                        const std::function<bool()>& interrupted) {
  const std::string input = join({lines.begin(), lines.end()}, "\n") + "\n";
  std::string_view unsent = input;
  std::vector<double> rewards;
  const auto refuse_extra = [&](std::string_view given) {
    if (received_.empty()) return;
    fail(fmt::format("wrote `{}`, which answers no line. Write one line for each",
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
      rewards.push_back(parse(std::string_view(received_).substr(0, end), lines[rewards.size()]));
      received_.erase(0, end + 1);
      silence.restart();
    }
    if (rewards.size() == lines.size()) break;
    const std::string& given = lines[rewards.size()];
    if (received_.size() > kLongestRewardLine)
      fail(fmt::format("wrote `{}...` without a line's end", printable(utf8_prefix(received_, 200))), given);
    if (!alive) fail("ended without answering. It must go on reading lines until its input ends", given);
    if (silence.seconds() > settings_.timeout) {
      fail(fmt::format("has not answered in {:g} s. Flush its output after each line, or raise --reward_timeout",
                       settings_.timeout),
           given);
    }
  }
  refuse_extra(lines.back());
  return rewards;
}

}  // namespace finetune
