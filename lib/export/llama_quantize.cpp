#include "export/llama_quantize.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/error.h"
#include "base/strings.h"

namespace finetune {
namespace {

void run(const std::vector<std::string>& options, const fs::path& from, const fs::path& to, const std::string& type) {
  const fs::path program = find_llama_quantize();
  constexpr size_t kBytesShown = 600;
  const Staged log(from.string() + ".log");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.path().c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  std::vector<std::string> words = {program, from, to, type};
  words.insert(words.begin() + 1, options.begin(), options.end());
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  pid_t child = 0;
  const int error = posix_spawn(&child, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  while (error == 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (error == 0 && status == 0 && fs::exists(to)) return;
  const std::string said = error != 0 ? std::generic_category().message(error) : read_file(log.path());
  throw MachineError("{} failed. Choose --dtype q8_0 or float16, which do not need it. It said:\n{}", program.string(),
                     said.substr(said.size() - std::min(said.size(), kBytesShown)));
}

}  // namespace

fs::path find_llama_quantize() {
  for (const std::string& folder : split(environment("PATH").value_or(""), ':')) {
    fs::path program = fs::path(folder) / "llama-quantize";
    if (!folder.empty() && access(program.c_str(), X_OK) == 0) return program;
  }
  throw MachineError(
      "--dtype: this type needs llama-quantize, which is not on PATH. Install llama.cpp, or choose q8_0 or float16.");
}

void run_llama_quantize(const fs::path& from, const fs::path& to, const std::string& type) { run({}, from, to, type); }

void dequantise_gguf(const fs::path& from, const fs::path& to) { run({"--allow-requantize"}, from, to, "F16"); }

}  // namespace finetune
