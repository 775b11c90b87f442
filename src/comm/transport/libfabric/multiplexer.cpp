#include "comm/transport/libfabric/multiplexer.hpp"

#include <algorithm>
#include <bit>
#include <exception>
#include <stdexcept>

namespace shoal::comm {
namespace {

constexpr std::size_t kPostedReceives = 12;
constexpr std::size_t kMostPacketsInFlight = 32;

}  // namespace

bool Multiplexer::Circuit::can_write() const {
  return credit >= credit_for(Device::kLongestMessage) && outbox.size() < kMostPacketsInFlight;
}

Multiplexer::Multiplexer(std::unique_ptr<Device> device, int rank, Milliseconds patience)
    : device_(std::move(device)),
      pool_(*device_),
      cache_(*device_),
      rank_(rank),
      patience_(patience),
      receives_(kPostedReceives) {
  if (rank_ >= PacketTag::kNoRank) throw std::runtime_error("the job has too many ranks for libfabric's tags");
  fill_random(&token_, sizeof token_);
  token_ >>= 32 - PacketTag::kTokenBits;
  address_ = PacketAddress{rank_, token_, device_->address()}.to_bytes();
  // A limit on registered memory shows here, at start-up.
  for (Packet& receive : receives_) {
    receive.buffer = &pool_.take(Device::kLongestMessage);
    spare_receives_.push_back(&receive);
  }
  post_receives();
}

Multiplexer::Circuit* Multiplexer::dial(std::string_view bytes) {
  const std::optional<PacketAddress> address = PacketAddress::from_bytes(bytes);
  if (!address || circuits_.contains({address->rank, true})) return nullptr;
  const std::optional<Device::Peer> peer = device_->add_peer(address->device);
  if (!peer) return nullptr;
  Buffer& buffer = pool_.take(address_.size());
  Circuit& circuit = circuits_[{address->rank, true}];
  circuit.key = {address->rank, true};
  circuit.peer = peer;
  circuit.token = address->token;
  send(circuit, buffer, address_.copy(reinterpret_cast<char*>(buffer.memory.get()), buffer.bytes));
  return &circuit;
}

Multiplexer::Circuit* Multiplexer::accept() {
  if (unaccepted_.empty()) return nullptr;
  Circuit* circuit = unaccepted_.front();
  unaccepted_.pop_front();
  if (unaccepted_.empty()) doorbell_.silence();
  return circuit;
}

void Multiplexer::close(Circuit& circuit) {
  circuit.closed = circuit.write_ended = true;
  circuit.awaited = false;
  circuit.inbox = {};
  post(circuit);
}

void Multiplexer::send(Circuit& circuit, Buffer& buffer, std::size_t bytes) {
  circuit.credit -= credit_for(bytes);
  enqueue(circuit, {{{}, buffer.memory.get(), bytes, buffer.registration.get()}, &circuit, {}, &buffer},
          {.number = circuit.numbered++});
}

void Multiplexer::send(Circuit& circuit, RegistrationCache::Pinned pinned, std::byte* data, std::size_t bytes) {
  circuit.credit -= credit_for(bytes);
  ++circuit.borrowed;
  enqueue(circuit, {{{}, data, bytes, pinned.registration}, &circuit, {}, nullptr, std::move(pinned.block)},
          {.number = circuit.numbered++});
}

void Multiplexer::pop(Circuit& circuit) {
  circuit.inbox.pop();
  const std::uint32_t credit = circuit.inbox.take_credit();
  if (credit == 0) return;
  Buffer& buffer = pool_.take(0);
  enqueue(circuit, {{{}, buffer.memory.get(), 0, buffer.registration.get()}, &circuit, {}, &buffer},
          {.number = credit, .is_credit = 1});
}

void Multiplexer::enqueue(Circuit& circuit, Packet packet, PacketTag tag) {
  tag.sender_dialled = circuit.key.second ? 1 : 0;
  tag.sender = rank_;
  tag.token = circuit.token;
  packet.tag = tag;
  circuit.held += packet.bytes;
  circuit.outbox.push_back(std::move(packet));
  post(circuit);
}

void Multiplexer::post(Circuit& circuit) {
  while (circuit.posted < circuit.outbox.size()) {
    Packet& packet = circuit.outbox[circuit.posted];
    const Device::Posted posted = circuit.write_ended
                                      ? Device::Posted::Failed
                                      : device_->send(packet, *circuit.peer, std::bit_cast<std::uint64_t>(packet.tag));
    if (posted == Device::Posted::TryLater) {
      give_up_if_unreachable(circuit);
      backlog_.insert(circuit.key);
      return;
    }
    circuit.reached = true;
    ++circuit.posted;
    if (posted == Device::Posted::Failed) finish_send(packet, false);
  }
}

void Multiplexer::give_up_if_unreachable(Circuit& circuit) const {
  if (circuit.reached) return;
  circuit.refused_since = circuit.refused_since.value_or(Clock::now());
  if (Clock::now() - *circuit.refused_since <= patience_) return;
  const std::string cause = device_->last_failure();
  circuit.failure =
      "it has not connected within SHOAL_PEER_TIMEOUT" + (cause.empty() ? "" : "; its last error was " + cause);
  circuit.write_ended = true;
}

void Multiplexer::finish_send(Packet& packet, bool succeeded) {
  Circuit& circuit = *packet.circuit;
  packet.done = true;
  if (packet.buffer) pool_.give_back(*packet.buffer);
  if (std::exchange(packet.borrowed, nullptr)) --circuit.borrowed;
  // A peer that has sent all it meant to may leave before its credit comes.
  if (!succeeded && !packet.tag.is_credit && !std::exchange(circuit.write_ended, true))
    circuit.failure = device_->last_failure();
  for (; !circuit.outbox.empty() && circuit.outbox.front().done; circuit.outbox.pop_front()) {
    // Bytes that have failed stay held, so nobody takes them for delivered.
    if (!circuit.write_ended) circuit.held -= circuit.outbox.front().bytes;
    --circuit.posted;
  }
  ring(circuit);
}

void Multiplexer::post_receives() {
  for (; !spare_receives_.empty(); spare_receives_.pop_back()) {
    Packet& receive = *spare_receives_.back();
    receive.data = receive.buffer->memory.get();
    receive.bytes = receive.buffer->bytes;
    receive.registration = receive.buffer->registration.get();
    if (device_->receive(receive) != Device::Posted::Yes) return;
  }
}

void Multiplexer::finish_receive(Packet& receive, const Device::Completion& completion) {
  spare_receives_.push_back(&receive);
  const auto tag = std::bit_cast<PacketTag>(completion.tag);
  const CircuitKey key{tag.sender, tag.sender_dialled == 0};
  const bool may_begin_circuit = tag.sender_dialled != 0 && tag.is_credit == 0;
  if (!completion.succeeded || tag.token != token_ || (!may_begin_circuit && !circuits_.contains(key))) return;
  Circuit& circuit = circuits_[key];
  circuit.key = key;
  if (circuit.closed) return;
  ring(circuit);
  if (tag.is_credit) {
    circuit.credit = std::min<std::uint32_t>(circuit.credit + tag.number, kPacketWindow);
    return;
  }

  std::string_view bytes(reinterpret_cast<const char*>(receive.data), std::min(completion.bytes, receive.bytes));
  Storage storage;
  try {
    if (bytes.size() > kLongestCopiedPacket)
      storage.buffer = {std::exchange(receive.buffer, &pool_.take(receive.bytes)), GiveBack{&pool_}};
  } catch (const std::exception&) {
    // With no buffer to take its place, this packet is copied too.
  }
  if (!storage.buffer) {
    storage.copy.assign(bytes.begin(), bytes.end());
    bytes = {storage.copy.data(), storage.copy.size()};
  }
  circuit.read_ended = circuit.read_ended || !circuit.inbox.add(tag.number, bytes, std::move(storage));
  if (!circuit.peer && circuit.inbox.front()) read_first_packet(circuit);
}

void Multiplexer::read_first_packet(Circuit& circuit) {
  const std::optional<PacketAddress> address = PacketAddress::from_bytes(circuit.inbox.front()->unread);
  if (address && address->rank == circuit.key.first) circuit.peer = device_->add_peer(address->device);
  if (!address || !circuit.peer) return close(circuit);
  circuit.token = address->token;
  circuit.inbox.pop();
  unaccepted_.push_back(&circuit);
  doorbell_.ring();
}

void Multiplexer::ring(Circuit& circuit) {
  if (std::exchange(circuit.awaited, false)) circuit.bell.ring();
}

bool Multiplexer::is_awaited() const {
  return std::ranges::any_of(circuits_, [](const auto& entry) { return entry.second.awaited; });
}

bool Multiplexer::advance() {
  std::array<Device::Completion, Device::kMostCompletions> completions;
  const std::size_t count = device_->poll(completions);
  for (const Device::Completion& completion : std::span(completions).first(count)) {
    auto& packet = static_cast<Packet&>(*completion.operation);
    if (packet.circuit) {
      finish_send(packet, completion.succeeded);
    } else {
      finish_receive(packet, completion);
    }
  }
  post_receives();
  for (const CircuitKey& key : std::exchange(backlog_, {})) post(circuits_.at(key));
  return count > 0;
}

}  // namespace shoal::comm
