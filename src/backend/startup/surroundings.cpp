#include "backend/startup/surroundings.hpp"

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace shoal::backend {
namespace {

struct ProcessFacts {
  int id = 0;
  int parent = 0;
  int group = 0;
  int terminal = 0;
};

/// This process first.
std::vector<ProcessFacts> ancestry() {
  constexpr std::size_t kMostAncestors = 256;
  std::vector<ProcessFacts> line;
  for (int id = getpid(); id > 0 && line.size() < kMostAncestors; id = line.back().parent) {
    std::string text;
    std::getline(std::ifstream("/proc/" + std::to_string(id) + "/stat"), text, '\0');
    // The fields follow the program's name, which is in parentheses and may hold anything.
    std::istringstream fields(text.substr(text.rfind(')') + 1));
    ProcessFacts facts{id};
    char state = 0;
    int session = 0;
    if (!(fields >> state >> facts.parent >> facts.group >> session >> facts.terminal)) break;
    line.push_back(facts);
  }
  return line;
}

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
    for (; found && socket_ < 0; found = found->ai_next) {
      socket_ = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
      const timeval limit{.tv_sec = 30};
      for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) setsockopt(socket_, SOL_SOCKET, option, &limit, sizeof limit);
      if (::connect(socket_, found->ai_addr, found->ai_addrlen) != 0) hang_up();
    }
  }
  ~PmiConnection() { hang_up(); }
  PmiConnection(const PmiConnection&) = delete;
  PmiConnection& operator=(const PmiConnection&) = delete;

  /// Sends a line, and returns what comes up to the end of a line that holds `last`. Empty if that never comes.
  std::string ask(const std::string& line, std::string_view last) const {
    constexpr std::size_t kLongestAnswer = 4096;
    if (send(socket_, line.data(), line.size(), MSG_NOSIGNAL) != std::ssize(line)) return {};
    std::string answer;
    while (answer.find('\n', answer.find(last)) == std::string::npos) {
      std::array<char, 256> buffer{};
      const ssize_t received = TEMP_FAILURE_RETRY(recv(socket_, buffer.data(), buffer.size(), 0));
      if (received <= 0 || answer.size() > kLongestAnswer) return {};
      answer.append(buffer.data(), received);
    }
    return answer;
  }

 private:
  void hang_up() {
    if (socket_ >= 0) close(socket_);
    socket_ = -1;
  }

  int socket_ = -1;
};

}  // namespace

// Only an interactive shell gives each command a process group of its own.
std::optional<bool> was_typed_under(int task) {
  for (const ProcessFacts& process : ancestry()) {
    if (process.id == task) return process.terminal != 0 && process.group != getpgrp();
  }
  return std::nullopt;
}

std::string hydra_control_port() {
  for (const ProcessFacts& process : ancestry()) {
    std::ifstream arguments("/proc/" + std::to_string(process.id) + "/cmdline");
    std::string word;
    if (!std::getline(arguments, word, '\0') || !word.ends_with("hydra_pmi_proxy")) continue;
    while (std::getline(arguments, word, '\0')) {
      if (word == "--control-port" && std::getline(arguments, word, '\0')) return word.substr(word.rfind(':') + 1);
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
