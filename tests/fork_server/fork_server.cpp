// Preloaded into a program, this waits where the libraries have been initialised and none of the program's own code
// has run, and forks there once for each request. tests/forks.py is the client.
//
// Standard input is a socket of packets. A request is the number of arguments, the arguments and the changes to the
// environment, each ended by a zero byte, with four descriptors: the standard three and the working directory. The
// replies are the child's pid, and then its wait status.

#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>
#include <string>
#include <vector>

namespace {

struct Request {
  std::string text;
  std::array<int, 4> descriptors{};
};

void check(bool succeeded, const char* what) {
  if (succeeded) return;
  std::perror(what);
  _exit(EXIT_FAILURE);
}

void reply(const std::string& text) { check(send(STDIN_FILENO, text.data(), text.size(), 0) > 0, "send"); }

Request receive() {
  const ssize_t size = recv(STDIN_FILENO, nullptr, 0, MSG_PEEK | MSG_TRUNC);
  if (size <= 0) _exit(EXIT_SUCCESS);  // the client has gone
  Request request{.text = std::string(size, '\0')};
  iovec text{.iov_base = request.text.data(), .iov_len = request.text.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof request.descriptors)> control{};
  msghdr message{.msg_iov = &text, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
  check(recvmsg(STDIN_FILENO, &message, 0) == size && message.msg_controllen == control.size(), "recvmsg");
  std::memcpy(request.descriptors.data(), CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof request.descriptors);
  return request;
}

// Returns only in a child, with the request's text.
std::string serve() {
  reply("ready");
  while (true) {
    const Request request = receive();
    const pid_t child = fork();
    check(child >= 0, "fork");
    if (child == 0) {
      for (int file = STDIN_FILENO; file <= STDERR_FILENO; ++file)
        check(dup2(request.descriptors[file], file) == file, "dup2");
      check(fchdir(request.descriptors.back()) == 0, "fchdir");
    }
    for (const int descriptor : request.descriptors) close(descriptor);
    if (child == 0) return request.text;
    reply(std::to_string(child));
    int status = 0;
    check(waitpid(child, &status, 0) == child, "waitpid");
    reply(std::to_string(status));
  }
}

// Exit handlers run in reverse order. So all that the program registers runs before this one, and only the teardown of
// what the libraries set up before the fork is left out.
void leave(int code, void* /*unused*/) {
  std::fflush(nullptr);
  _exit(code);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" int __libc_start_main(void* main, int /*argc*/, char** /*argv*/, void* init, void* fini,
                                 void* /*libraries_fini*/, void* stack_end) {
  std::string text = serve();
  const int count = std::stoi(text);
  std::vector<char*> words;
  for (size_t at = text.find('\0') + 1; at < text.size(); at = text.find('\0', at) + 1) words.push_back(&text[at]);
  for (char* change : std::span(words).subspan(count)) putenv(change);  // a name alone is removed
  words.resize(count);
  words.push_back(nullptr);
  on_exit(leave, nullptr);
  const auto start = reinterpret_cast<decltype(&__libc_start_main)>(dlsym(RTLD_NEXT, "__libc_start_main"));
  return start(main, count, words.data(), init, fini, nullptr, stack_end);
}
