#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "comm/net/mailroom.hpp"
#include "comm/net/messages.hpp"

/// Puts arbitrary bytes through every parser of what comes from a socket or the store. The fuzzer and the tests share
/// it.
namespace shoal::comm::test {

inline constexpr int kWireRanks = 4;

/// Returns the number of messages, or -1 if the bytes were refused. Aborts if a message does not survive encoding.
inline int parse_as_control(std::string_view bytes, std::size_t piece) {
  MessageParser parser(kWireRanks);
  std::vector<Message> messages;
  for (std::size_t at = 0; at < bytes.size(); at += piece) {
    if (!parser.feed(bytes.substr(at, piece), messages)) return -1;
  }
  for (const Message& message : messages) {
    std::vector<Message> again;
    if (!MessageParser(kWireRanks).feed(encode(message), again) || encode(again.at(0)) != encode(message)) std::abort();
  }
  return static_cast<int>(messages.size());
}

/// Returns the number of receives that were filled, or -1 if the bytes were refused. Receive k has context 1, tag k,
/// check 0 and 8 k bytes. They are posted one by one as the bytes come, and one is withdrawn.
inline int parse_as_data(std::string_view bytes, std::size_t piece) {
  static CompletionQueue queue;
  queue.ended.clear();
  Mailroom mailroom(kBaselineKernels);
  std::array<std::vector<std::byte>, 6> buffers;
  std::array<Extent, 6> extents;
  std::array<Transfer, 6> receives;
  for (std::size_t turn = 0; turn * piece < bytes.size() || turn < receives.size(); ++turn) {
    if (turn < receives.size()) {
      buffers[turn].resize(8 * turn);
      extents[turn] = {buffers[turn].data(), buffers[turn].size()};
      receives[turn].peer = turn % 2 == 0 ? 1 : Transfer::kAnyPeer;
      receives[turn].envelope = {1, static_cast<std::int64_t>(turn), 0, 8 * turn};
      receives[turn].cursor = Cursor({&extents[turn], 1});
      receives[turn].join(queue);
      mailroom.post(receives[turn]);
    }
    if (turn == 9 && receives[5].pending()) mailroom.withdraw(receives[5]);
    if (turn == 11) mailroom.forget(2);
    const std::string_view part = bytes.substr(std::min(bytes.size(), turn * piece), piece);
    for (auto rest = std::as_bytes(std::span(part)); !rest.empty();) {
      if (!mailroom.feed(1, rest)) return -1;
    }
  }
  return static_cast<int>(
      std::ranges::count_if(receives, [](const Transfer& t) { return t.state == Transfer::State::Done; }));
}

inline void parse_as_everything(std::string_view bytes) {
  if (bytes.empty()) return;
  const std::size_t piece = 1 + static_cast<unsigned char>(bytes.front());
  bytes.remove_prefix(1);
  parse_as_control(bytes, piece);
  parse_as_data(bytes, piece);
  decode_invitation(bytes);
  Hello hello;
  bytes.copy(reinterpret_cast<char*>(&hello), sizeof hello);
  if (hello.is_valid({0x1234567890abcdef, 0x42}, 0, kWireRanks)) std::abort();
}

}  // namespace shoal::comm::test
