#include "export/llama_quantize.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "base/error.h"
#include "base/strings.h"

namespace finetune {

std::optional<fs::path> find_llama_quantize() {
  for (const std::string& folder : split(environment("PATH").value_or(""), ':')) {
    fs::path program = fs::path(folder) / "llama-quantize";
    if (!folder.empty() && access(program.c_str(), X_OK) == 0) return program;
  }
  return std::nullopt;
}

void run_llama_quantize(const fs::path& program, const fs::path& from, const fs::path& to, const std::string& type) {
  constexpr size_t kBytesShown = 600;
  const Staged log(from.string() + ".log");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.path().c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  std::array<std::string, 4> words = {program, from, to, type};
  const std::array<char*, 5> arguments = {words[0].data(), words[1].data(), words[2].data(), words[3].data(), nullptr};
  pid_t child = 0;
  const int error = posix_spawn(&child, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  while (error == 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (error == 0 && status == 0) return;
  const std::string said = error != 0 ? std::generic_category().message(error) : read_file(log.path());
  throw MachineError("{} failed. Choose --dtype q8_0 or float16, which do not need it. It said:\n{}", program.string(),
                     said.substr(said.size() - std::min(said.size(), kBytesShown)));
}

std::string llama_quantize_command(const fs::path& from, const fs::path& to, const std::string& type) {
  const auto quoted = [](std::string path) {
    replace_all(path, "'", R"('\'')");
    return "'" + path + "'";
  };
  return fmt::format("llama-quantize {} {} {}", quoted(from), quoted(to), type);
}

}  // namespace finetune
