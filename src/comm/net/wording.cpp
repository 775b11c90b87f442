#include "comm/net/wording.hpp"

#include <array>
#include <cstdio>

namespace shoal::comm {

std::string seconds_text(Milliseconds duration) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%g s", std::chrono::duration<double>(duration).count());
  return text.data();
}

Fault interruption(int name) { return {ErrorKind::Aborted, rank_text(name) + " was interrupted", {name}}; }

Fault forgery(int name, int other) {
  const std::vector<int> names = {std::min(name, other), std::max(name, other)};
  return {ErrorKind::System,
          "bytes between " + ranks_text(names) +
              " were altered or replayed on the way\nThey failed the check against the job's key, and were not used. "
              "The network between these ranks is faulty, or someone is tampering with it.",
          names};
}

Fault failed_send(int name, int other, const std::string& why) {
  return {ErrorKind::System,
          rank_text(name) + " cannot send to " + rank_text(other) + " through libfabric\nThe provider says: " + why +
              ". Neither process has ended. Check the RDMA network between them, and `ulimit -l` on both.",
          {name, other}};
}

Fault silent_link(int name, int other, const std::string& interface, Milliseconds silence) {
  return {ErrorKind::System,
          rank_text(name) + " can no longer reach " + rank_text(other) + " over " + interface +
              "\nNothing that it sent there has been acknowledged for " + seconds_text(silence) +
              ", although the first link works. Check that link, or take it out of SHOAL_SOCKET_IFNAME.",
          {name, other}};
}

}  // namespace shoal::comm
