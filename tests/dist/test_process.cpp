#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <catch2/catch.hpp>
#include <csignal>

#include "base/error.h"
#include "base/process.h"

namespace finetune {
namespace {

struct ShellRun {
  ShellRun(const std::string& script, bool isolated) {
    std::array<int, 2> ends{};
    REQUIRE(pipe2(ends.data(), O_CLOEXEC) == 0);
    output = Descriptor(ends[0]);
    const Descriptor writer(ends[1]);
    process.emplace(Process::Options{"/bin/sh", {"sh", "-c", script}, {{"GIVEN", "a b"}}, {{1, ends[1]}}, isolated},
                    "");
  }

  // Waits for some output. Empty once no process holds the pipe.
  std::string read_some() const {
    std::array<char, 64> block{};
    const ssize_t size = read(output.get(), block.data(), block.size());
    REQUIRE(size >= 0);
    return {block.data(), static_cast<size_t>(size)};
  }

  Descriptor output;
  std::optional<Process> process;
};

TEST_CASE("a child gets its variables and descriptors, and gives its status") {
  ShellRun run("echo \"$GIVEN\"; exit 7", /*isolated=*/false);
  CHECK(run.read_some() == "a b\n");
  const int status = run.process->wait();
  CHECK(WEXITSTATUS(status) == 7);
}

TEST_CASE("a program that cannot be started is named, with the cause and the fix") {
  CHECK_THROWS_WITH(Process({"/no/such/program", {"program"}}, "Install it."),
                    "cannot start program: No such file or directory. Install it.");
}

TEST_CASE("only an ordinary child inherits an ignored signal") {
  const bool isolated = GENERATE(false, true);
  const auto before = std::signal(SIGHUP, SIG_IGN);
  ShellRun run("kill -s HUP $$", isolated);
  std::signal(SIGHUP, before);
  const int status = run.process->wait();
  CHECK(WIFSIGNALED(status) == isolated);
}

TEST_CASE("an isolated child's own children end with it") {
  ShellRun run("(sleep 20; echo survived) & echo started; wait", /*isolated=*/true);
  CHECK(run.read_some() == "started\n");
  run.process.reset();
  CHECK(run.read_some().empty());
}

}  // namespace
}  // namespace finetune
