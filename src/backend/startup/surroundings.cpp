#include "backend/startup/surroundings.hpp"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "comm/os/process.hpp"
#include "comm/os/procfs.hpp"

namespace shoal::backend {
namespace {

/// A connection that speaks version 1 of the process management interface: lines of key=value.
class PmiConnection {
 public:
  explicit PmiConnection(const std::string& address) {
    const std::size_t colon = address.rfind(':');
    const addrinfo hints{.ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (colon == std::string::npos) return;
    if (getaddrinfo(address.substr(0, colon).c_str(), address.substr(colon + 1).c_str(), &hints, &found) != 0) return;
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
    for (; found && !socket_; found = found->ai_next) {
      socket_ = comm::Descriptor(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
      const timeval limit{.tv_sec = 30};
      for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
        setsockopt(socket_.get(), SOL_SOCKET, option, &limit, sizeof limit);
      if (::connect(socket_.get(), found->ai_addr, found->ai_addrlen) != 0) socket_ = {};
    }
  }

  /// Sends a line, and returns what comes up to the end of a line that holds `last`. Empty if that never comes.
  std::string ask(const std::string& line, std::string_view last) const {
    constexpr std::size_t kLongestAnswer = 4096;
    if (send(socket_.get(), line.data(), line.size(), MSG_NOSIGNAL) != std::ssize(line)) return {};
    std::string answer;
    while (answer.find('\n', answer.find(last)) == std::string::npos) {
      std::array<char, 256> buffer{};
      const ssize_t received = TEMP_FAILURE_RETRY(recv(socket_.get(), buffer.data(), buffer.size(), 0));
      if (received <= 0 || answer.size() > kLongestAnswer) return {};
      answer.append(buffer.data(), received);
    }
    return answer;
  }

 private:
  comm::Descriptor socket_;
};

}  // namespace

// Only an interactive shell gives each command a process group of its own.
std::optional<bool> was_typed_under(int task) {
  for (const comm::ProcessStatus& process : comm::ancestry_of(getpid())) {
    if (process.id == task) return process.terminal != 0 && process.group != getpgrp();
  }
  return std::nullopt;
}

std::string hydra_control_port() {
  for (const comm::ProcessStatus& process : comm::ancestry_of(getpid())) {
    const std::vector<std::string> words = comm::arguments_of(process.id);
    if (words.empty() || !words[0].ends_with("hydra_pmi_proxy")) continue;
    if (const auto option = std::ranges::find(words, "--control-port"); words.end() - option > 1) {
      return option[1].substr(option[1].rfind(':') + 1);
    }
  }
  return {};
}

int ask_pmi_for_size(const std::string& address, int rank) {
  constexpr std::string_view kKey = "size=";
  const PmiConnection proxy(address);
  const std::string answer = proxy.ask("cmd=initack pmiid=" + std::to_string(rank) + "\n", "debug=");
  int size = 0;
  if (const std::size_t at = answer.find(kKey); at != std::string::npos) {
    std::istringstream(answer.substr(at + kKey.size())) >> size;
    // The proxy kills the job if a process hangs up without this.
    proxy.ask("cmd=finalize\n", "finalize_ack");
  }
  if (size > 0) return size;
  throw std::invalid_argument("PMI_PORT is \"" + address +
                              "\", but nothing there told the job's size. Set WORLD_SIZE, or start mpiexec without "
                              "-pmi-port.");
}

}  // namespace shoal::backend
