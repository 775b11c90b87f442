#include <gtest/gtest.h>

#include <random>
#include <string>

#include "wire_check.hpp"

namespace shoal::comm::test {
namespace {

using Kind = FrameHeader::Kind;

std::string frame(const FrameHeader& header) {
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) +
         std::string(std::min<std::size_t>(header.bytes, 100), 'x');
}

std::string good_control() {
  const Fault fault{ErrorKind::Timeout, "rank 1 never entered", {1}};
  return encode(Message{}) + encode(Message{Table{std::vector<Card>(kWireRanks)}}) +
         encode(Message{Departure{Departure::How::Died, {2}, fault}, 1, Message::kEveryone, 7}) +
         encode(Message{Answer{5, {3, 2, 10, {{3, 99, "barrier()"}}, {0}, 2}}, 1, 0});
}

std::string good_data() {
  return frame({{1, 0, 0, 0}, 0, 0}) + frame({{1, 3, 0, 24}, 0, 10}) + frame({{1, 3, 0, 24}, 10, 14}) +
         frame({{2, 0, 0, 9}, 0, 9}) + frame({{1, 4, 0, 32}, 0, 0, Kind::RequestToSend, 0, 7}) +
         frame({{1, 4, 0, 32}, 0, 32, Kind::Eager, 0, 7});
}

TEST(Wire, IsParsedAlikeHoweverItIsCut) {
  for (const std::size_t piece : {1, 7, 48, 1000}) {
    EXPECT_EQ(parse_as_control(good_control(), piece), 4);
    EXPECT_EQ(parse_as_data(good_data(), piece), 3);
  }
}

TEST(Wire, FollowsAMessageFromFlowToFlow) {
  const auto part = [](std::uint64_t offset, std::uint16_t next) {
    std::string bytes = frame({{1, 3, 0, 24}, offset, 6, Kind::Direct, next});
    return bytes.replace(sizeof(FrameHeader), 6, 6, static_cast<char>('a' + offset / 6));
  };
  EXPECT_EQ(parse_as_flows({{{part(0, 2) + part(18, 0)}, {part(12, 0)}, {part(6, 1)}}}), "aaaaaabbbbbbccccccdddddd");
  EXPECT_EQ(parse_as_flows({{{part(0, 3) + part(6, 0) + part(12, 0) + part(18, 0)}}}), "");
}

TEST(Wire, OpensACircuitOnlyForAPacketWithItsSendersAddress) {
  const auto packet = [](int number, const std::string& bytes) {
    return std::string{static_cast<char>(number), static_cast<char>(2 << 6 | 1 << 5), static_cast<char>(bytes.size())} +
           bytes;
  };
  const auto opened_by = [&](std::uint32_t rank) {
    return packet(2, "second") + packet(0, PacketAddress{rank, 9, "there"}.to_bytes()) + packet(1, "first ");
  };
  EXPECT_EQ(parse_as_packets(opened_by(2)), "first second");
  EXPECT_EQ(parse_as_packets(opened_by(3)), "");
}

TEST(Wire, RefusesWhatIsOversizedOrOutOfRange) {
  EXPECT_EQ(parse_as_control("\xff\xff\xff\x7f", 4), -1);
  EXPECT_EQ(parse_as_control(encode(Message{Departure{Departure::How::Died, {kWireRanks}}}), 9), -1);
  EXPECT_EQ(parse_as_control(encode(Message{Inquiry{}, -5, Message::kEveryone}), 9), -1);
  EXPECT_EQ(parse_as_control(encode(Message{Table{}}), 9), -1);
  EXPECT_EQ(parse_as_data(frame({{1, 1, 0, 8}, 0, 9}), 9), -1);
  EXPECT_EQ(parse_as_data(frame({{1, 1, 0, 8}, 4, 4}), 9), -1);
  EXPECT_EQ(parse_as_data(frame({{1, 1, 0, 1ULL << 60}, 0, 1U << 30}), 9), -1);
  EXPECT_EQ(parse_as_data(frame({{1, 1, 0, kCredits + 1}, 0, 8, Kind::Eager}), 9), -1);
  const std::string request = frame({{1, 1, 0, 8}, 0, 0, Kind::RequestToSend, 0, 3});
  EXPECT_EQ(parse_as_data(request + request, 9), -1);
  EXPECT_EQ(parse_as_data(request + frame({{1, 1, 0, 16}, 0, 16, Kind::Direct, 0, 3}), 9), -1);
  // A vast message is only a claim, and costs nothing until its bytes come.
  EXPECT_EQ(parse_as_data(frame({{9, 1, 0, 1ULL << 60}, 0, 100}), 9), 0);
}

TEST(Wire, NeverYieldsMoreThanWasSentWhenDamaged) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 3000; ++trial) {
    std::string bytes = trial % 2 == 0 ? good_control() : good_data();
    bytes[random() % bytes.size()] = static_cast<char>(random());
    EXPECT_LE(parse_as_control(bytes, 1 + random() % 99), 4);
    EXPECT_LE(parse_as_data(bytes, 1 + random() % 99), 3);
    bytes[0] = static_cast<char>(trial);
    if (trial < 500) parse_as_everything(bytes);
  }
}

}  // namespace
}  // namespace shoal::comm::test
