#include "survive/job/spare.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "comm/os/procfs.hpp"

namespace shoal::survival {

bool can_fork(int known) {
  const auto is_harmless = [&](int file) { return file <= STDERR_FILENO || file == known; };
  return comm::threads_of(getpid()).size() == 1 && std::ranges::all_of(comm::open_descriptors(), is_harmless);
}

std::optional<std::int64_t> fork_spares(const Descriptor& socket, const std::function<pid_t()>& fork_process) {
  protocol::send(socket, protocol::Hello{.can_fork = true});
  for (;;) {
    std::vector<Descriptor> files;
    const std::optional<protocol::Message> message = protocol::receive(socket, &files);
    if (!message || std::holds_alternative<protocol::Done>(*message)) return std::nullopt;
    const auto* request = std::get_if<protocol::Fork>(&*message);
    if (request == nullptr) continue;
    // A child loses the message's own descriptors as it is forked.
    const Descriptor output(dup(files.at(0).get()));
    const Descriptor errors(dup(files.at(1).get()));
    const pid_t child = fork_process();
    if (child == 0) {
      // As an orphan, the spare becomes the launcher's child.
      if (fork() != 0) _exit(0);
      setsid();
      dup2(output.get(), STDOUT_FILENO);
      dup2(errors.get(), STDERR_FILENO);
      return request->fork_id;
    }
    while (child > 0 && waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
  }
}

}  // namespace shoal::survival
