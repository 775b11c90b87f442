#include "survive/job/spare.hpp"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <iterator>
#include <string>
#include <vector>

namespace shoal::survival {

bool can_fork(int known) {
  namespace fs = std::filesystem;
  if (std::distance(fs::directory_iterator("/proc/self/task"), {}) != 1) return false;
  std::vector<int> open;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) open.push_back(std::stoi(entry.path().filename()));
  // The listing's own descriptor is closed by now.
  std::erase_if(open, [&](int file) { return file <= STDERR_FILENO || file == known || fcntl(file, F_GETFD) < 0; });
  return open.empty();
}

std::optional<std::int64_t> fork_spares(const Descriptor& line, const std::function<pid_t()>& fork_process) {
  for (auto message = receive(line); message && message->kind != Say::Done; message = receive(line)) {
    if (message->kind != Say::Fork) continue;
    // A child loses the message's own descriptors as it is forked.
    const std::array output{dup(message->files.at(0).get()), dup(message->files.at(1).get())};
    const pid_t child = fork_process();
    if (child == 0) {
      // As an orphan, the spare becomes the launcher's child.
      if (fork() != 0) _exit(0);
      setsid();
      dup2(output[0], STDOUT_FILENO);
      dup2(output[1], STDERR_FILENO);
    }
    for (const int file : output) close(file);
    if (child == 0) return message->number(0);
    while (child > 0 && waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
  }
  return std::nullopt;
}

}  // namespace shoal::survival
