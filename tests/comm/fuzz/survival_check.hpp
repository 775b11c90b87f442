#pragma once

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "comm/codec.hpp"
#include "survive/keeper/keeper.hpp"
#include "survive/store/table.hpp"

/// Puts arbitrary bytes through the store of a job that survives, and through its keeper.
namespace shoal::survival::test {

/// Returns false where the server would drop the client. Aborts if an answer does not survive encoding.
inline bool ask_table(Table& table, std::string& received) try {
  while (const std::optional<Fields> request = take_fields(received)) {
    const Fields answer = table.answer(*request);
    std::string encoded = comm::codec::frame(answer);
    if (take_fields(encoded) != answer || !encoded.empty()) std::abort();
  }
  return true;
} catch (const std::logic_error&) {
  return false;
}

inline void parse_as_store(std::string_view bytes, std::size_t piece) {
  Table table;
  std::string received;
  for (std::size_t at = 0; at < bytes.size(); at += piece) {
    if (!ask_table(table, received.append(bytes.substr(at, piece)))) break;
  }
  // The same as text, with a line for each request, so that the operations are reached without the lengths being right.
  Fields request(1);
  for (const char letter : bytes) {
    if (letter == '\n') {
      received = comm::codec::frame(std::exchange(request, Fields(1)));
      ask_table(table, received);
    } else if (letter == ' ') {
      request.emplace_back();
    } else {
      request.back() += letter;
    }
  }
}

class IdleLauncher final : public Launcher {
 public:
  static Descriptor nothing() {
    return Descriptor::from([] { return open("/dev/null", O_WRONLY | O_CLOEXEC); });
  }
  bool has_spares() const override { return true; }
  std::array<Descriptor, 2> open_output(std::int64_t /*fork_id*/) override { return {nothing(), nothing()}; }
  void adopt(pid_t /*forked*/, std::int64_t /*fork_id*/) override {}
  void ranked(pid_t /*process*/, int /*member*/, int /*rank*/) override {}
};

/// Each message is a byte for its connection and what else happens, a byte for its length, and then its bytes.
inline void parse_as_keeper(std::string_view bytes, bool has_launcher) {
  std::cerr.setstate(std::ios::failbit);
  const std::string name = "fuzz/" + std::to_string(getpid());
  IdleLauncher launcher;
  Keeper keeper(protocol::listen_on(name), has_launcher ? &launcher : nullptr, has_launcher ? 2 : 0);
  std::array<Descriptor, 4> clients;
  const Descriptor file = IdleLauncher::nothing();
  for (int messages = 0; bytes.size() >= 3 && messages < 32; ++messages) {
    const unsigned head = static_cast<unsigned char>(bytes[0]);
    const std::string_view body = bytes.substr(2, 1 + static_cast<unsigned char>(bytes[1]));
    bytes.remove_prefix(2 + body.size());
    Descriptor& client = clients[head % clients.size()];
    if (!client) {
      client = protocol::dial(name);
      keeper.serve({});
    }
    if ((head & 4U) != 0) {
      const protocol::FileRequest request{static_cast<protocol::FileRequest::Kind>(body[0]),
                                          std::string(body.substr(1)), head >> 4U};
      protocol::send(client, request, std::array{file.get()});
    } else {
      ::send(client.get(), body.data(), body.size(), MSG_NOSIGNAL);
    }
    if ((head & 8U) != 0) client = {};
    keeper.serve({});
    // The keeper waits for room to answer.
    for (const Descriptor& each : clients) {
      while (each && recv(each.get(), nullptr, 0, MSG_DONTWAIT | MSG_TRUNC) > 0) continue;
    }
  }
}

}  // namespace shoal::survival::test
