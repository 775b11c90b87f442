#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "comm/os/sleep.hpp"
#include "comm/transport/libfabric/buffers.hpp"
#include "comm/transport/libfabric/packets.hpp"

namespace shoal::comm {

/// Keeps a device's connections, each a virtual *circuit*, and moves their packets. It has no lock and no thread.
class Multiplexer {
 public:
  using Buffer = BufferPool::Buffer;
  /// A circuit's peer, and whether this side dialled.
  using CircuitKey = std::pair<std::uint32_t, bool>;
  struct Circuit;

  struct Packet : Operation {
    Circuit* circuit = nullptr;  ///< Null in a receive.
    PacketTag tag;
    Buffer* buffer = nullptr;
    std::shared_ptr<std::byte> borrowed;
    bool done = false;
  };

  struct GiveBack {
    BufferPool* pool;
    void operator()(Buffer* buffer) const { pool->give_back(*buffer); }
  };
  struct Storage {
    std::unique_ptr<Buffer, GiveBack> buffer;
    std::vector<char> copy;
  };

  struct Circuit {
    CircuitKey key;
    std::optional<Device::Peer> peer;  ///< Known once the first packet has been read.
    std::uint32_t token = 0;

    PacketInbox<Storage> inbox;
    bool read_ended = false;

    std::deque<Packet> outbox;  ///< From the oldest that is not done.
    std::size_t posted = 0;     ///< How many of them the device has had.
    std::size_t held = 0;
    std::size_t borrowed = 0;
    std::uint32_t numbered = 0;
    std::uint32_t credit = kPacketWindow;
    bool write_ended = false;
    std::string failure;   ///< Why writing has ended, if the device ended it.
    bool reached = false;  ///< Whether the device has ever taken a packet for the peer.
    std::optional<Instant> refused_since;

    Bell bell;
    bool awaited = false;  ///< The bell must ring at the next change.
    bool closed = false;

    bool can_write() const;
  };

  /// A provider that cannot connect to a peer only ever says to try again. After `patience` that ends the circuit.
  Multiplexer(std::unique_ptr<Device> device, int rank, Milliseconds patience);
  ~Multiplexer() { device_->stop(); }
  Multiplexer(const Multiplexer&) = delete;
  Multiplexer& operator=(const Multiplexer&) = delete;

  const std::string& address() const { return address_; }
  BufferPool& pool() { return pool_; }
  RegistrationCache& cache() { return cache_; }

  /// Each gives null if there is no such circuit. Circuits last as long as the multiplexer.
  Circuit* dial(std::string_view address);
  Circuit* accept();
  const Bell& doorbell() const { return doorbell_; }
  /// Drops what the circuit has not sent, and all that still comes for it.
  void close(Circuit& circuit);

  /// These two need `circuit.can_write()`.
  void send(Circuit& circuit, Buffer& buffer, std::size_t bytes);
  void send(Circuit& circuit, RegistrationCache::Pinned pinned, std::byte* data, std::size_t bytes);
  /// For when the front of the inbox has been read.
  void pop(Circuit& circuit);

  /// Returns whether anything completed.
  bool advance();
  std::optional<pollfd> to_poll() { return device_->to_poll(); }
  /// Whether the device has refused something for now, and will not say when to try again.
  bool has_refusals() const { return !backlog_.empty() || !spare_receives_.empty(); }
  bool is_awaited() const;

 private:
  void enqueue(Circuit& circuit, Packet packet, PacketTag tag);
  void post(Circuit& circuit);
  /// For a packet that the device has refused for now.
  void give_up_if_unreachable(Circuit& circuit) const;
  void post_receives();
  void finish_send(Packet& packet, bool succeeded);
  void finish_receive(Packet& receive, const Device::Completion& completion);
  void read_first_packet(Circuit& circuit);
  static void ring(Circuit& circuit);

  std::unique_ptr<Device> device_;
  BufferPool pool_;
  RegistrationCache cache_;
  std::uint32_t rank_;
  Milliseconds patience_;
  std::uint32_t token_ = 0;
  std::string address_;
  std::vector<Packet> receives_;
  std::vector<Packet*> spare_receives_;
  std::map<CircuitKey, Circuit> circuits_;
  std::set<CircuitKey> backlog_;
  std::deque<Circuit*> unaccepted_;
  Bell doorbell_;
};

}  // namespace shoal::comm
