#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "comm/codec.hpp"
#include "comm/net/messages.hpp"
#include "comm/net/messaging/frame_reader.hpp"
#include "comm/transport/libfabric/multiplexer.hpp"
#include "comm/transport/tls/encryption.hpp"
#include "fake_device.hpp"
#include "pipes.hpp"

/// Puts arbitrary bytes through every parser of what comes from a socket or the store. The fuzzer and the tests share
/// it.
namespace shoal::comm::test {

inline constexpr int kWireRanks = 4;

/// Returns the number of messages, or -1 if the bytes were refused. Aborts if a message does not survive encoding.
inline int parse_as_control(std::string_view bytes, std::size_t piece) {
  std::string unparsed;
  std::vector<Message> messages;
  for (std::size_t at = 0; at < bytes.size(); at += piece) {
    if (!take_messages(unparsed.append(bytes.substr(at, piece)), kWireRanks, messages)) return -1;
  }
  for (const Message& message : messages) {
    std::vector<Message> again;
    unparsed = encode(message);
    if (!take_messages(unparsed, kWireRanks, again) || encode(again.at(0)) != encode(message)) std::abort();
  }
  return static_cast<int>(messages.size());
}

/// Returns the number of receives that were filled, or -1 if the bytes were refused. Receive k has context 1, tag k,
/// check 0 and 8 k bytes. They are posted one by one as the bytes come, and one is withdrawn.
inline int parse_as_data(std::string_view bytes, std::size_t piece) {
  static CompletionQueue queue;
  queue.ended.clear();
  Matcher matcher(kBaselineKernels);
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
      matcher.post(receives[turn]);
    }
    if (turn == 9 && receives[5].pending()) matcher.withdraw(receives[5]);
    if (turn == 11) matcher.forget(2);
    const std::string_view part = bytes.substr(std::min(bytes.size(), turn * piece), piece);
    for (auto rest = std::as_bytes(std::span(part)); !rest.empty();) {
      if (!matcher.feed(1, rest)) return -1;
    }
  }
  return static_cast<int>(
      std::ranges::count_if(receives, [](const Transfer& t) { return t.state == Transfer::State::Done; }));
}

/// Takes the bytes of flows 0, 1 and 2. Returns the payload that a receive of 24 bytes with context 1 and tag 3 got.
inline std::string parse_as_flows(std::array<Pipe, 3> flows) {
  static CompletionQueue queue;
  queue.ended.clear();
  std::mt19937 random(1);
  Pipe unused;
  FrameReader reader;
  reader.add_main(std::make_unique<PipeEnd>(flows[0], unused, random));
  for (const std::uint32_t flow : {1, 2}) reader.add_flow(flow, std::make_unique<PipeEnd>(flows[flow], unused, random));
  std::string payload(24, '.');
  const Extent extent{reinterpret_cast<std::byte*>(payload.data()), payload.size()};
  Transfer receive{.peer = 1, .envelope = {1, 3, 0, payload.size()}, .cursor = Cursor({&extent, 1})};
  receive.join(queue);
  Matcher matcher(kBaselineKernels);
  matcher.post(receive);
  std::mutex mutex;
  Lock lock(mutex);
  for (int turn = 0; turn < 20; ++turn) reader.read(1, matcher, lock);
  return receive.state == Transfer::State::Done ? payload : "";
}

/// Returns what can be read from the circuits that the packets open. Each is 2 bytes for its number, its flags and its
/// sender, 1 for its length, and then its bytes. One of length 255 fills a buffer.
inline std::string parse_as_packets(std::string_view bytes) {
  auto owned = std::make_unique<FakeDevice>();
  FakeDevice& device = *owned;
  Multiplexer multiplexer(std::move(owned), 0, Milliseconds(1000));
  const std::uint32_t token = PacketAddress::from_bytes(multiplexer.address()).value_or(PacketAddress{}).token;
  std::vector<Multiplexer::Circuit*> circuits = {multiplexer.dial(PacketAddress{1, 0, "there"}.to_bytes())};
  std::string read;
  for (int packets = 0; bytes.size() >= 3 && packets < 64; ++packets) {
    const unsigned head = static_cast<unsigned char>(bytes[0]) | static_cast<unsigned char>(bytes[1]) << 8U;
    const std::size_t length = static_cast<unsigned char>(bytes[2]);
    const PacketTag tag{head, head >> 12U, head >> 13U, head >> 14U, token};
    device.arriving.emplace_back(std::bit_cast<std::uint64_t>(tag),
                                 length == 255 ? std::string(Device::kLongestMessage, 'L') : bytes.substr(3, length));
    bytes.remove_prefix(std::min(bytes.size(), 3 + length % 255));
    multiplexer.advance();
    if (Multiplexer::Circuit* circuit = multiplexer.accept()) circuits.push_back(circuit);
    for (Multiplexer::Circuit* circuit : circuits) {
      for (; circuit->inbox.front(); multiplexer.pop(*circuit)) read += circuit->inbox.front()->unread.substr(0, 255);
    }
  }
  return read;
}

/// Aborts if either side of a TLS connection yields a byte, which only a holder of the key could bring about.
inline void parse_as_tls(std::string_view bytes, Side side) {
  std::mt19937 random(2);
  Pipe in{std::string(bytes)};
  Pipe out;
  const auto connection = encrypt(std::make_unique<PipeEnd>(in, out, random), Key{7}, side);
  for (int turn = 0; turn < 8; ++turn) {
    char byte = 0;
    if (read_some(*connection, &byte, 1).value_or(0) != 0 || write_some(*connection, "x").value_or(0) != 0)
      std::abort();
  }
}

/// The same for bytes that are slipped in after the handshake.
inline void parse_as_records(std::string_view bytes) {
  std::mt19937 random(2);
  Pipe there;
  Pipe back;
  const auto sender = encrypt(std::make_unique<PipeEnd>(back, there, random), Key{7}, Side::Dialling);
  const auto receiver = encrypt(std::make_unique<PipeEnd>(there, back, random), Key{7}, Side::Accepting);
  std::array<char, 16> buffer{};
  for (std::size_t sent = 0; read_some(*receiver, buffer.data(), 1) != 1; sender->flush())
    sent += write_some(*sender, sent == 0 ? "x" : "").value_or(0);
  there.bytes = bytes;
  for (int turn = 0; turn < 8; ++turn) {
    if (read_some(*receiver, buffer.data(), buffer.size()).value_or(0) != 0) std::abort();
  }
}

inline void parse_as_everything(std::string_view bytes) {
  if (bytes.empty()) return;
  const std::size_t piece = 1 + static_cast<unsigned char>(bytes.front());
  bytes.remove_prefix(1);
  parse_as_control(bytes, piece);
  parse_as_data(bytes, piece);
  decode_invitation(bytes);
  codec::decode<Fault>(bytes);
  PacketAddress::from_bytes(bytes);
  // These cost more, so each input goes through only one.
  const auto third = [&](std::size_t index) { return Pipe{std::string(bytes.substr(index * (bytes.size() / 3)))}; };
  if (piece % 8 < 3) parse_as_flows({third(0), third(1), third(2)});
  if (piece % 8 == 3 || piece % 8 == 4) parse_as_packets(bytes);
  if (piece % 8 == 5) parse_as_tls(bytes, piece % 16 < 8 ? Side::Accepting : Side::Dialling);
  if (piece % 32 == 6) parse_as_records(bytes);
  Hello hello;
  bytes.copy(reinterpret_cast<char*>(&hello), sizeof hello);
  if (hello.is_valid({0x1234567890abcdef, 0x42}, 0, kWireRanks)) std::abort();
}

}  // namespace shoal::comm::test
