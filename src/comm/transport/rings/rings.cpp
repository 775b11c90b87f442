#include "comm/transport/rings/rings.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <utility>

#include "comm/os/clock.hpp"
#include "comm/os/memory.hpp"
#include "comm/os/sleep.hpp"
#include "comm/os/socket.hpp"

namespace shoal::comm {
namespace {

constexpr std::size_t kRingHeadBytes = 4096;
// Bytes are handed over in pieces, so that the two sides copy at the same time.
constexpr std::size_t kRingPieceBytes = 32768;

/// What one side tells the other about one ring. A side that is about to sleep sets `sleeps` and then reads the other's
/// `moved`; the other stores `moved` and then reads `sleeps`. All four are sequentially consistent, so one sees the
/// other.
struct RingEnd {
  alignas(128) std::atomic<std::uint64_t> moved;
  alignas(128) std::atomic<bool> sleeps;
  std::atomic<bool> closed;
};

struct RingHead {
  RingEnd writer;
  RingEnd reader;
};
static_assert(2 * sizeof(RingHead) <= kRingHeadBytes);

class RingConnection final : public Connection {
 public:
  /// Side 0 writes to the first ring.
  RingConnection(std::unique_ptr<Connection> socket, std::shared_ptr<Mapping> memory, int side)
      : socket_(std::move(socket)),
        memory_(std::move(memory)),
        capacity_((memory_->bytes() - kRingHeadBytes) / 2),
        out_(ring(side)),
        in_(ring(1 - side)) {}

  ~RingConnection() override {
    if (owner_process_.is_this_process()) in_.head.reader.closed = true;
  }
  RingConnection(const RingConnection&) = delete;
  RingConnection& operator=(const RingConnection&) = delete;

  void open_with(Descriptor file, std::size_t opening_bytes) {
    file_ = std::move(file);
    opening_bytes_ = opening_bytes;
  }

  std::optional<std::size_t> write(std::span<const iovec> pieces) override {
    // A sender that never has to wait would not otherwise learn that its reader has died.
    if (const Instant now = Clock::now(); now - probed_ > Milliseconds(1)) {
      probed_ = now;
      polled_ = true;
    }
    hear_bells();
    if (hung_up_ || out_.head.reader.closed) return std::nullopt;
    IoCursor source(pieces);
    if (opening_bytes_ > 0) {
      const auto sent = send_some(*socket_->socket(), source.take(opening_bytes_).data(), opening_bytes_, &file_);
      if (sent != opening_bytes_) return sent == 0 ? sent : std::nullopt;
      open_with({}, 0);
    }
    while (!source.rest().empty()) {
      if (out_.moved - out_.theirs + kRingPieceBytes > capacity_) out_.theirs = out_.head.reader.moved;
      const std::size_t room = capacity_ - std::min<std::uint64_t>(out_.moved - out_.theirs, capacity_);
      if (room == 0) break;
      out_.head.writer.moved = out_.moved += source.copy_to(next_piece(out_, room));
      wake(out_.head.reader);
    }
    return source.passed();
  }

  std::optional<std::size_t> read(std::span<const iovec> pieces) override {
    hear_bells();  // Before the ring: what a side wrote before it hung up is still delivered.
    const auto waiting = [this] {
      if (in_.theirs == in_.moved) in_.theirs = in_.head.writer.moved;
      return std::min<std::uint64_t>(in_.theirs - in_.moved, capacity_);
    };
    IoCursor destination(pieces);
    while (!destination.rest().empty() && waiting() > 0)
      in_.head.reader.moved = in_.moved += destination.copy_from(next_piece(in_, waiting()));
    const std::size_t bytes = destination.passed();
    if (bytes > 0) wake(in_.head.writer);
    if (bytes == 0 && hung_up_ && waiting() == 0) return std::nullopt;
    return bytes;
  }

  pollfd to_poll(bool reading, bool writing) override {
    if (!reading && !writing) return {-1, 0, 0};
    polled_ = true;
    if (writing && opening_bytes_ > 0) return socket_->to_poll(false, true);
    if (reading) in_.head.reader.sleeps = true;
    if (writing) out_.head.writer.sleeps = true;
    const bool ready =
        (reading && in_.head.writer.moved != in_.moved) || (writing && out_.moved - out_.head.reader.moved < capacity_);
    return ready ? kReadyNow : socket_->to_poll(true, false);
  }

 private:
  struct Ring {
    RingHead& head;
    std::byte* data;
    std::uint64_t moved = 0;
    std::uint64_t theirs = 0;  // The other side's count when it was last looked at.
  };

  Ring ring(int index) const {
    return {reinterpret_cast<RingHead*>(memory_->data())[index], memory_->data() + kRingHeadBytes + index * capacity_};
  }

  /// At most `bytes` from this side's position, which ends at the ring's end too.
  std::span<char> next_piece(const Ring& ring, std::size_t bytes) const {
    const std::size_t at = ring.moved & (capacity_ - 1);
    return {reinterpret_cast<char*>(ring.data) + at, std::min({bytes, capacity_ - at, kRingPieceBytes})};
  }

  void wake(RingEnd& other) {
    if (other.sleeps && other.sleeps.exchange(false)) write_some(*socket_, "!");
  }

  // Not in to_poll(), where a thread could take the bell that another sleeps on, and then leave without moving bytes.
  void hear_bells() {
    if (!std::exchange(polled_, false)) return;
    std::array<char, 64> bells{};
    if (!read_some(*socket_, bells.data(), bells.size())) hung_up_ = true;
  }

  std::unique_ptr<Connection> socket_;
  std::shared_ptr<Mapping> memory_;
  std::size_t capacity_;
  Ring out_;
  Ring in_;
  Descriptor file_;
  std::size_t opening_bytes_ = 0;
  Instant probed_;
  bool polled_ = false;
  bool hung_up_ = false;
  OwnerProcess owner_process_;
};

}  // namespace

std::unique_ptr<Connection> dial_rings(std::unique_ptr<Connection> socket, std::size_t opening_bytes,
                                       std::size_t ring_bytes) {
  if (!socket) return nullptr;
  Descriptor file = make_memory_file("shoal-rings", kRingHeadBytes + 2 * ring_bytes);
  auto connection = std::make_unique<RingConnection>(std::move(socket), Mapping::of(file), 0);
  connection->open_with(std::move(file), opening_bytes);
  return connection;
}

std::unique_ptr<Connection> accept_rings(std::unique_ptr<Connection> socket, const Descriptor& memory) {
  // The kernel drops a descriptor for which the receiver has no room.
  errno = EMFILE;
  if (!memory) throw_errno("receiving shared memory");
  std::shared_ptr<Mapping> mapping = Mapping::of(memory);
  errno = EPROTO;
  if (mapping->bytes() <= kRingHeadBytes || !std::has_single_bit((mapping->bytes() - kRingHeadBytes) / 2))
    throw_errno("receiving shared memory");
  return std::make_unique<RingConnection>(std::move(socket), std::move(mapping), 1);
}

}  // namespace shoal::comm
