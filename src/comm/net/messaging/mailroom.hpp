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

/// Parses the bytes that peers send, and pairs their messages with receives. A message that comes before its receive
/// is kept, in memory that grows only as its bytes arrive. It knows nothing of sockets or threads.
class Mailroom {
 public:
  explicit Mailroom(const Kernels& kernels) : kernels_(kernels) {}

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

  /// The stream on which its next bytes travel.
  std::uint32_t stream_from(int peer) { return boxes_[peer].stream; }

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
  struct Place {
    std::uint64_t context;
    std::int64_t tag;
    int peer;
    std::uint64_t serial = 0;
    auto operator<=>(const Place&) const = default;
  };

  struct Kept {
    Envelope envelope;
    std::uint64_t ticket = 0;  // Set while only the offer has come.
    std::uint64_t charge = 0;
    std::vector<std::byte> bytes;
  };
  using Shelf = std::map<Place, Kept>;

  struct Box {
    std::size_t receives = 0;
    // Offers by their tickets, before and after a receive has taken them.
    std::map<std::uint64_t, Shelf::iterator> offered;
    std::map<std::uint64_t, Transfer*> accepted;
    std::uint64_t owed = 0;

    std::uint32_t stream = 0;
    FrameHeader frame;
    std::size_t header_filled = 0;
    std::size_t frame_left = 0;
    std::uint64_t message_left = 0;
    // The current message goes to one of these, or with neither is dropped.
    Transfer* target = nullptr;
    std::optional<Shelf::iterator> keeping;
  };

  Shelf::iterator oldest_message_for(const Transfer& receive);
  Transfer* take_oldest_receive(int peer, const Envelope& envelope);
  void unlist(const Transfer& receive);
  void claim(Shelf::iterator kept, Transfer& receive);
  void accept(int peer, std::uint64_t ticket, Transfer& receive);
  Shelf::iterator discard(Shelf::iterator kept);
  void refund(int peer, std::uint64_t charge);

  bool begin_frame(int peer, Box& box);
  void begin_message(int peer, Box& box, std::uint64_t charge);
  bool begin_offered_payload(int peer, Box& box, std::uint64_t charge);
  static void advance(Box& box, std::size_t bytes);

  ExtentKernels kernels_;
  std::unordered_map<int, Box> boxes_;
  std::map<Place, Transfer*> receives_;
  std::size_t receives_from_any_ = 0;
  Shelf kept_;
  std::vector<std::pair<int, Reply>> replies_;
  Tombstones forgotten_;
  std::uint64_t serial_ = 0;
};

}  // namespace shoal::comm
