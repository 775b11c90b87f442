#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "comm/transport/libfabric/device.hpp"

/// How a connection's bytes travel as tagged messages, which are called *packets* here.
///
/// A packet has no header, so that it can be sent from the caller's memory: its tag says all. Packets are numbered,
/// since providers may reorder them. A sender may have a *window* of them at a receiver, which returns *credit* as it
/// reads them. The dialling side's first packet holds its address.
namespace shoal::comm {

struct PacketTag {
  static constexpr int kNumberBits = 12;
  static constexpr int kRankBits = 20;
  static constexpr int kTokenBits = Device::kTagBits - kNumberBits - kRankBits - 2;
  static constexpr std::uint32_t kNoRank = (1U << kRankBits) - 1;

  std::uint64_t number : kNumberBits = 0;  ///< Counts round. In a credit, the amount.
  std::uint64_t is_credit : 1 = 0;
  std::uint64_t sender_dialled : 1 = 0;
  std::uint64_t sender : kRankBits = 0;
  std::uint64_t token : kTokenBits = 0;  ///< The receiver's, which keeps out the strays of an earlier job.
  std::uint64_t unused : 64 - Device::kTagBits = 0;
};
static_assert(sizeof(PacketTag) == sizeof(std::uint64_t));

/// What an endpoint's peers dial.
struct PacketAddress {
  std::uint32_t rank = 0;
  std::uint32_t token = 0;
  std::string device;

  std::string to_bytes() const {
    const std::uint64_t head = std::uint64_t{token} << 32 | rank;
    return std::string(reinterpret_cast<const char*>(&head), sizeof head) + device;
  }

  static std::optional<PacketAddress> from_bytes(std::string_view bytes) {
    constexpr std::size_t kLongest = 512;
    std::uint64_t head = 0;
    if (bytes.size() <= sizeof head || bytes.size() > kLongest) return std::nullopt;
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&head), sizeof head));
    PacketAddress address{static_cast<std::uint32_t>(head), static_cast<std::uint32_t>(head >> 32), std::string(bytes)};
    if (address.rank >> PacketTag::kRankBits != 0 || address.token >> PacketTag::kTokenBits != 0) return std::nullopt;
    return address;
  }
};

/// In KiB, as credit is.
inline constexpr std::uint32_t kPacketWindow = 2048;
/// A packet up to this size is copied as it arrives. A longer one keeps the whole buffer that it came in.
inline constexpr std::size_t kLongestCopiedPacket = 32768;

inline std::uint32_t credit_for(std::size_t bytes) {
  return static_cast<std::uint32_t>(bytes > kLongestCopiedPacket ? Device::kLongestMessage / 1024 : bytes / 1024 + 1);
}

/// The packets that have come on one connection and have not been read. `Storage` is what keeps a packet's bytes.
template <class Storage>
class PacketInbox {
 public:
  struct Packet {
    std::string_view unread;
    Storage storage;
    std::uint32_t credit = 0;
  };

  /// Returns false, and keeps nothing, if the packet repeats another or overruns the window.
  bool add(std::uint32_t number, std::string_view bytes, Storage&& storage) {
    const std::uint64_t ahead = (number - next_) % (std::uint64_t{1} << PacketTag::kNumberBits);
    const std::uint32_t credit = credit_for(bytes.size());
    if (bytes.empty() || ahead >= kPacketWindow || used_ + credit > kPacketWindow || packets_.contains(next_ + ahead))
      return false;
    used_ += credit;
    packets_.emplace(next_ + ahead, Packet{bytes, std::move(storage), credit});
    return true;
  }

  /// The next in order, if it has come. It stays in place until pop().
  Packet* front() {
    return !packets_.empty() && packets_.begin()->first == next_ ? &packets_.begin()->second : nullptr;
  }

  void pop() { owed_ += packets_.extract(next_++).mapped().credit; }

  /// The credit that it is time to return, or 0.
  std::uint32_t take_credit() {
    if (owed_ < kPacketWindow / 4) return 0;
    used_ -= owed_;
    return std::exchange(owed_, 0);
  }

 private:
  std::map<std::uint64_t, Packet> packets_;
  std::uint64_t next_ = 0;
  std::uint32_t used_ = 0;
  std::uint32_t owed_ = 0;
};

}  // namespace shoal::comm
