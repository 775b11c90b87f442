#include "survive/keeper/line.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <fstream>
#include <iterator>
#include <sstream>
#include <system_error>

namespace shoal::survival {
namespace {

struct alignas(cmsghdr) Attachments : std::array<char, CMSG_SPACE(kFilesInMessage * sizeof(int))> {};

template <typename Call>
Descriptor with_address(const std::string& name, int flags, Call call) {
  Descriptor line = Descriptor::from([&] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0); });
  if (!line) comm::throw_errno("making a socket for the keeper");
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::string whole = "shoal-keeper/" + std::to_string(geteuid()) + "/" + name;
  const std::size_t length = whole.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const auto bytes = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return call(line.get(), reinterpret_cast<sockaddr*>(&address), bytes) == 0 ? std::move(line) : Descriptor();
}

ucred peer_of(const Descriptor& line) {
  ucred peer{.pid = 0, .uid = static_cast<uid_t>(-1)};
  socklen_t length = sizeof peer;
  getsockopt(line.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length);
  return peer;
}

Descriptor if_own(Descriptor line) { return line && peer_of(line).uid == geteuid() ? std::move(line) : Descriptor(); }

template <typename Call>
ssize_t uninterrupted(Call call) {
  ssize_t result = 0;
  while ((result = call()) < 0 && errno == EINTR) continue;
  return result;
}

/// The words of /proc/PID/stat that follow the program's name, which may hold any character.
std::vector<std::string> status_of(pid_t process) {
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(process) + "/stat"), line, '\0');
  std::istringstream words(line.substr(line.rfind(')') + 1));
  return {std::istream_iterator<std::string>(words), {}};
}

}  // namespace

Descriptor listen_on(const std::string& name) {
  Descriptor listener = with_address(name, SOCK_NONBLOCK, bind);
  if (listener && listen(listener.get(), SOMAXCONN) != 0) comm::throw_errno("listening as the keeper");
  return listener;
}

Descriptor dial(const std::string& name) { return if_own(with_address(name, 0, connect)); }

Descriptor answer(const Descriptor& listener) {
  return if_own(Descriptor::from([&] { return accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC); }));
}

pid_t process_at(const Descriptor& line) { return peer_of(line).pid; }

bool send(const Descriptor& line, const Message& message, std::span<const int> files) {
  std::string bytes(1, static_cast<char>(message.kind));
  for (const std::string& field : message.fields) bytes.append(field, 0, field.find('\0')).push_back('\0');
  iovec piece{bytes.data(), bytes.size()};
  msghdr header{.msg_iov = &piece, .msg_iovlen = 1};
  Attachments attachments{};
  if (!files.empty()) {
    header.msg_control = attachments.data();
    header.msg_controllen = CMSG_SPACE(files.size_bytes());
    cmsghdr* control = CMSG_FIRSTHDR(&header);
    *control = {.cmsg_len = CMSG_LEN(files.size_bytes()), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(control), files.data(), files.size_bytes());
  }
  return uninterrupted([&] { return sendmsg(line.get(), &header, MSG_NOSIGNAL); }) > 0;
}

std::optional<Message> receive(const Descriptor& line) {
  const ssize_t length = uninterrupted([&] { return recv(line.get(), nullptr, 0, MSG_PEEK | MSG_TRUNC); });
  if (length <= 0) return std::nullopt;
  std::string bytes(static_cast<std::size_t>(length), '\0');
  iovec piece{bytes.data(), bytes.size()};
  Attachments attachments{};
  msghdr header{
      .msg_iov = &piece, .msg_iovlen = 1, .msg_control = attachments.data(), .msg_controllen = attachments.size()};
  if (uninterrupted([&] { return recvmsg(line.get(), &header, MSG_CMSG_CLOEXEC); }) <= 0) return std::nullopt;

  Message message{static_cast<Say>(bytes[0])};
  std::istringstream fields(bytes.substr(1));
  for (std::string field; std::getline(fields, field, '\0');) message.fields.push_back(field);
  if (const cmsghdr* control = CMSG_FIRSTHDR(&header); control != nullptr && control->cmsg_type == SCM_RIGHTS) {
    std::vector<int> files((control->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(files.data(), CMSG_DATA(control), files.size() * sizeof(int));
    for (const int file : files) message.files.push_back(Descriptor::from([file] { return file; }));
  }
  if ((header.msg_flags & MSG_CTRUNC) != 0) {
    throw std::system_error(EMFILE, std::generic_category(), "receiving protected memory; see ulimit -n");
  }
  return message;
}

std::int64_t monotonic_now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::string lifelong_name(pid_t process) {
  constexpr std::size_t kStartTime = 19;
  const std::vector<std::string> status = status_of(process);
  return status.size() > kStartTime && status[0] != "Z" ? std::to_string(process) + "." + status[kStartTime] : "";
}

pid_t parent_of(pid_t process) {
  const std::vector<std::string> status = status_of(process);
  return status.size() > 1 ? std::stoi(status[1]) : 0;
}

std::string launcher_address(pid_t supervisor) { return "run/" + lifelong_name(supervisor); }

}  // namespace shoal::survival
