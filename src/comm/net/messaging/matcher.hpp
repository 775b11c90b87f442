#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "comm/net/messaging/frames.hpp"
#include "comm/net/messaging/tombstones.hpp"

namespace shoal::comm {

/// Parses the bytes that peers send, and pairs their messages with receives. One that comes before its receive is
/// *unexpected*, and is kept in memory that grows only as its bytes arrive. It knows nothing of sockets or threads.
class Matcher {
 public:
  explicit Matcher(const Kernels& kernels) : kernels_(kernels) {}

  void post(Transfer& receive);
  /// The rest of a message that it had begun to take is dropped.
  void withdraw(Transfer& receive);
  /// Drops the messages for a group, both those that are kept and those still to come.
  void forget(std::uint64_t context);

  /// Whether a receive could be served by reading from `peer`. Until then its bytes are best left in the socket.
  bool wants(int peer);

  /// Takes bytes from `peer`, up to the end of one frame, and removes them from `bytes`. Returns false if they are
  /// malformed.
  bool feed(int peer, std::span<const std::byte>& bytes);

  /// The flow on which its next bytes travel.
  std::uint32_t flow_from(int peer) { return senders_[peer].flow; }

  /// Where the rest of the current frame belongs, if that is a receive's buffer. The caller may fill it directly, and
  /// then reports how much it wrote.
  struct Window {
    Cursor cursor;
    std::size_t bytes = 0;
  };
  Window window(int peer);
  void filled(int peer, std::size_t bytes);

  /// The replies that have fallen due, each with its peer.
  std::vector<std::pair<int, Reply>> take_replies() { return std::exchange(replies_, {}); }

 private:
  /// Sorts messages and receives so that those which can pair are side by side, oldest first.
  struct MatchKey {
    std::uint64_t context;
    std::int64_t tag;
    int peer;
    std::uint64_t serial = 0;
    auto operator<=>(const MatchKey&) const = default;
  };

  struct Unexpected {
    Envelope envelope;
    std::uint64_t rendezvous = 0;  // Set while only the request to send has come.
    std::uint64_t credits = 0;
    std::vector<std::byte> bytes;
  };
  using UnexpectedQueue = std::map<MatchKey, Unexpected>;

  struct Sender {
    std::size_t receives = 0;
    // Requests to send by their rendezvous, before and after a receive has matched them.
    std::map<std::uint64_t, UnexpectedQueue::iterator> requested;
    std::map<std::uint64_t, Transfer*> cleared;
    std::uint64_t credits_owed = 0;

    std::uint32_t flow = 0;
    FrameHeader frame;
    std::size_t header_filled = 0;
    std::size_t frame_left = 0;
    std::uint64_t message_left = 0;
    // The current message goes to one of these, or with neither is dropped.
    Transfer* target = nullptr;
    std::optional<UnexpectedQueue::iterator> keeping;
  };

  UnexpectedQueue::iterator oldest_message_for(const Transfer& receive);
  Transfer* take_oldest_receive(int peer, const Envelope& envelope);
  void remove_posted(const Transfer& receive);
  void match_unexpected(UnexpectedQueue::iterator kept, Transfer& receive);
  void clear_to_send(int peer, std::uint64_t rendezvous, Transfer& receive);
  UnexpectedQueue::iterator discard(UnexpectedQueue::iterator kept);
  void return_credits(int peer, std::uint64_t credits);

  bool begin_frame(int peer, Sender& sender);
  void begin_message(int peer, Sender& sender, std::uint64_t credits);
  bool begin_rendezvous_payload(int peer, Sender& sender, std::uint64_t credits);
  static void advance(Sender& sender, std::size_t bytes);

  ExtentKernels kernels_;
  std::unordered_map<int, Sender> senders_;
  std::map<MatchKey, Transfer*> posted_;
  std::size_t receives_from_any_ = 0;
  UnexpectedQueue unexpected_;
  std::vector<std::pair<int, Reply>> replies_;
  Tombstones forgotten_;
  std::uint64_t serial_ = 0;
};

}  // namespace shoal::comm
