#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <unordered_map>
#include <vector>

#include "comm/net/tombstones.hpp"
#include "comm/net/transfer.hpp"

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

  /// Where the rest of the current frame belongs, if that is a receive's buffer. The caller may fill it directly, and
  /// then reports how much it wrote.
  struct Window {
    Cursor cursor;
    std::size_t bytes = 0;
  };
  Window window(int peer);
  void filled(int peer, std::size_t bytes);

 private:
  struct Kept {
    Envelope envelope;
    std::uint64_t serial;
    std::vector<std::byte> bytes;
  };

  struct Box {
    std::list<Transfer*> receives;
    std::list<Kept> kept;
    FrameHeader frame;
    std::size_t header_filled = 0;
    std::size_t frame_left = 0;
    std::uint64_t message_left = 0;
    // The current message goes to one of these, or with neither is dropped.
    Transfer* target = nullptr;
    Kept* keeping = nullptr;
  };

  bool begin_frame(int peer, Box& box);
  void begin_message(int peer, Box& box);
  static void advance(Box& box, std::size_t bytes);
  void claim(int peer, std::list<Kept>::iterator kept, Transfer& receive);

  StreamKernels kernels_;
  std::unordered_map<int, Box> boxes_;
  std::list<Transfer*> receives_from_any_;
  Tombstones forgotten_;
  std::uint64_t serial_ = 0;
};

}  // namespace shoal::comm
