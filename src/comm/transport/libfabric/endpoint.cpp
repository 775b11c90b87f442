#include "comm/transport/libfabric/endpoint.hpp"

#include <algorithm>
#include <cerrno>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "comm/os/unlocked.hpp"
#include "comm/transport/libfabric/multiplexer.hpp"

namespace shoal::comm {
namespace {

using namespace std::chrono_literals;
using Circuit = Multiplexer::Circuit;

// Below this a copy costs less than a packet of its own.
constexpr std::size_t kLeastBorrowedBytes = 32768;

/// A provider moves nothing unless it is called, not even a peer's request to connect. Threads that use a connection
/// call it. When none does, a thread of the endpoint's does what the kernel does for a socket.
class LibfabricEndpoint final : public Endpoint, public std::enable_shared_from_this<LibfabricEndpoint> {
 public:
  LibfabricEndpoint(std::unique_ptr<Device> device, int rank, Milliseconds patience)
      : multiplexer(std::move(device), rank, patience), thread_(start_thread("shoal-fabric", [this] { run(); })) {}

  ~LibfabricEndpoint() override {
    {
      const std::lock_guard lock(mutex);
      stopping_ = true;
    }
    bell_.ring();
    thread_.join();
  }
  LibfabricEndpoint(const LibfabricEndpoint&) = delete;
  LibfabricEndpoint& operator=(const LibfabricEndpoint&) = delete;

  std::unique_ptr<Connection> dial(std::string_view address) override;
  std::unique_ptr<Connection> accept() override;
  pollfd to_poll() override { return multiplexer.doorbell().to_poll(); }

  void note_memory(const std::shared_ptr<std::byte>& block, std::size_t bytes) override {
    const std::lock_guard lock(mutex);
    if (bytes >= kLeastBorrowedBytes) multiplexer.cache().add(block, bytes);
  }

  // These two need the mutex.
  void advance_for_caller() {
    multiplexer.advance();
    called_ = true;
  }
  void wake_thread() {
    active_ = Clock::now();
    if (std::exchange(dozing_, false)) bell_.ring();
  }

  std::mutex mutex;
  Multiplexer multiplexer;

 private:
  void run();
  void pause(Lock& lock);

  Bell bell_;
  Instant active_;
  bool stopping_ = false;
  bool called_ = false;
  bool dozing_ = false;  // The thread is not watching the device closely.
  std::thread thread_;
};

void LibfabricEndpoint::run() {
  ask_for_short_slices();
  Lock lock(mutex);
  for (Instant swept; !stopping_;) {
    try {
      if (multiplexer.advance()) {
        active_ = Clock::now();
        unlocked(lock, [] { relax_processor(); });
        continue;
      }
    } catch (const std::exception&) {
      // The process is short of memory or descriptors. A circuit that has lost a packet stalls, which its call reports.
    }
    if (Clock::now() - swept > Milliseconds(100)) {
      swept = Clock::now();
      multiplexer.cache().sweep();
    }
    pause(lock);
  }
  // The last packets that came may still have to be acknowledged.
  multiplexer.advance();
}

void LibfabricEndpoint::pause(Lock& lock) {
  const bool awaited = multiplexer.is_awaited();
  // While callers spin on the device, waking for each packet would only take it from them.
  const bool leaves_it = std::exchange(called_, false) && !awaited;
  const std::optional<pollfd> due = leaves_it ? std::nullopt : multiplexer.to_poll();
  // A provider that cannot wake the thread is asked less and less often.
  const Clock::duration nap = std::clamp<Clock::duration>((Clock::now() - active_) / 8, 20us, 1ms);
  if (!due && awaited) return unlocked(lock, [&] { std::this_thread::sleep_for(nap); });
  std::vector descriptors = {bell_.to_poll(), due.value_or(pollfd{-1, 0, 0})};
  const Milliseconds limit(due && !multiplexer.has_refusals() ? 20 : 1);
  dozing_ = !due;
  unlocked(lock, [&] {
    wait_for_any(descriptors, limit);
    if (descriptors.front().revents != 0) bell_.silence();
  });
  dozing_ = false;
}

class CircuitConnection final : public Connection {
 public:
  CircuitConnection(std::shared_ptr<LibfabricEndpoint> endpoint, Circuit& circuit)
      : endpoint_(std::move(endpoint)), multiplexer_(endpoint_->multiplexer), circuit_(circuit) {}
  ~CircuitConnection() override {
    const std::lock_guard lock(endpoint_->mutex);
    multiplexer_.close(circuit_);
  }
  CircuitConnection(const CircuitConnection&) = delete;
  CircuitConnection& operator=(const CircuitConnection&) = delete;

  std::optional<std::size_t> write(std::span<const iovec> pieces) override { return send(pieces, false); }
  std::optional<std::size_t> lend(std::span<const iovec> pieces) override { return send(pieces, true); }
  std::optional<std::size_t> read(std::span<const iovec> pieces) override;

  bool flush() override {
    const std::lock_guard lock(endpoint_->mutex);
    if (circuit_.held > 0) endpoint_->advance_for_caller();
    return !circuit_.write_ended;
  }
  std::size_t held() const override {
    const std::lock_guard lock(endpoint_->mutex);
    return circuit_.held;
  }
  std::string failure() const override {
    const std::lock_guard lock(endpoint_->mutex);
    return circuit_.failure;
  }
  bool can_borrow() const override { return true; }
  bool has_borrowed() const override {
    const std::lock_guard lock(endpoint_->mutex);
    return circuit_.borrowed > 0;
  }

  pollfd to_poll(bool reading, bool writing) override {
    const std::lock_guard lock(endpoint_->mutex);
    if (reading && (circuit_.inbox.front() || circuit_.read_ended)) return kReadyNow;
    if (writing && (circuit_.can_write() || circuit_.write_ended)) return kReadyNow;
    if (!std::exchange(circuit_.awaited, true)) circuit_.bell.silence();
    endpoint_->wake_thread();
    return circuit_.bell.to_poll();
  }

 private:
  std::optional<std::size_t> send(std::span<const iovec> pieces, bool may_borrow);

  std::shared_ptr<LibfabricEndpoint> endpoint_;
  Multiplexer& multiplexer_;
  Circuit& circuit_;
};

std::optional<std::size_t> CircuitConnection::send(std::span<const iovec> pieces, bool may_borrow) {
  Lock lock(endpoint_->mutex);
  if (!circuit_.can_write()) endpoint_->advance_for_caller();
  IoCursor source(pieces);
  const auto pin_rest = [&] {
    const std::span<const std::byte> rest = std::as_bytes(source.rest());
    return may_borrow && rest.size() >= kLeastBorrowedBytes ? multiplexer_.cache().borrow(rest.data(), rest.size())
                                                            : std::nullopt;
  };
  while (!circuit_.write_ended && circuit_.can_write() && !source.rest().empty()) {
    if (std::optional<RegistrationCache::Pinned> pinned = pin_rest()) {
      const std::span<std::byte> front = std::as_writable_bytes(source.take(Device::kLongestMessage));
      multiplexer_.send(circuit_, std::move(*pinned), front.data(), front.size());
      continue;
    }
    IoCursor copied = source;
    std::size_t bytes = 0;
    do {
      bytes += source.take(Device::kLongestMessage - bytes).size();
    } while (bytes < Device::kLongestMessage && !source.rest().empty() && !pin_rest());
    Multiplexer::Buffer& buffer = multiplexer_.pool().take(bytes);
    unlocked(lock, [&] { copied.copy_to({reinterpret_cast<char*>(buffer.memory.get()), bytes}); });
    multiplexer_.send(circuit_, buffer, bytes);
  }
  return circuit_.write_ended ? std::nullopt : std::optional(source.passed());
}

std::optional<std::size_t> CircuitConnection::read(std::span<const iovec> pieces) {
  Lock lock(endpoint_->mutex);
  if (!circuit_.inbox.front()) endpoint_->advance_for_caller();
  IoCursor destination(pieces);
  while (!destination.rest().empty() && circuit_.inbox.front()) {
    std::string_view& unread = circuit_.inbox.front()->unread;
    unread.remove_prefix(unlocked(lock, [&] { return destination.copy_from(unread); }));
    if (unread.empty()) multiplexer_.pop(circuit_);
  }
  return destination.passed() == 0 && circuit_.read_ended ? std::nullopt : std::optional(destination.passed());
}

std::unique_ptr<Connection> LibfabricEndpoint::dial(std::string_view address) {
  Lock lock(mutex);
  Circuit* circuit = multiplexer.dial(address);
  lock.unlock();
  // The thread must keep trying while the provider connects.
  bell_.ring();
  errno = EHOSTUNREACH;
  return circuit ? std::make_unique<CircuitConnection>(shared_from_this(), *circuit) : nullptr;
}

std::unique_ptr<Connection> LibfabricEndpoint::accept() {
  Lock lock(mutex);
  Circuit* circuit = multiplexer.accept();
  lock.unlock();
  errno = EAGAIN;
  return circuit ? std::make_unique<CircuitConnection>(shared_from_this(), *circuit) : nullptr;
}

}  // namespace

std::string trial_address(std::string_view address) {
  PacketAddress trial = PacketAddress::from_bytes(address).value_or(PacketAddress{});
  trial.rank = PacketTag::kNoRank;
  trial.token ^= 1;
  return trial.to_bytes();
}

std::shared_ptr<Endpoint> open_libfabric_endpoint(std::unique_ptr<Device> device, int rank, Milliseconds patience,
                                                  std::string& address) {
  auto endpoint = std::make_shared<LibfabricEndpoint>(std::move(device), rank, patience);
  address = endpoint->multiplexer.address();
  return endpoint;
}

}  // namespace shoal::comm
