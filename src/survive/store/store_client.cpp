#include "survive/store/store_client.hpp"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "backend/recovery.hpp"
#include "comm/codec.hpp"
#include "comm/os/sleep.hpp"
#include "survive/store/table.hpp"

namespace shoal::survival {
namespace {

using Value = std::vector<std::uint8_t>;

std::string text_of(const Value& value) { return {value.begin(), value.end()}; }

Value value_of(const std::string& text) { return {text.begin(), text.end()}; }

/// Lets signals through, and tells when a store's timeout is over. One of zero never is.
class StoreDeadline {
 public:
  explicit StoreDeadline(std::chrono::milliseconds timeout) : timeout_(timeout) {}

  bool has_passed() const {
    if (elapsed() > backend::kSignalPoll) backend::check_signals();
    return timeout_ != c10d::Store::kNoTimeout && elapsed() > timeout_;
  }
  std::chrono::microseconds elapsed() const {
    return std::chrono::duration_cast<std::chrono::microseconds>(std::chrono::steady_clock::now() - began_);
  }

 private:
  std::chrono::milliseconds timeout_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
};

class StoreClient final : public c10d::Store {
 public:
  StoreClient(const comm::SideChannel& channel, std::string address, int port, std::chrono::milliseconds timeout)
      : Store(timeout),
        channel_(channel),
        address_(std::move(address)),
        port_(port),
        connection_(channel.connect(address_, port)) {}

  c10::intrusive_ptr<Store> clone() override {
    auto twin = c10::make_intrusive<StoreClient>(channel_, address_, port_, timeout_);
    // A connection that stayed idle without having proved itself would be dropped.
    twin->getNumKeys();
    return twin;
  }
  void set(const std::string& key, const Value& value) override { ask({"set", key, text_of(value)}); }
  Value compareSet(const std::string& key, const Value& expected, const Value& desired) override {
    return value_of(ask({"compare", key, text_of(expected), text_of(desired)}).at(0));
  }
  Value get(const std::string& key) override { return value_of(await_keys({key}, timeout_).at(0)); }
  std::int64_t add(const std::string& key, std::int64_t value) override {
    return std::stoll(ask({"add", key, std::to_string(value)}).at(0));
  }
  bool deleteKey(const std::string& key) override { return !ask({"delete", key}).empty(); }
  bool check(const Fields& keys) override { return find(keys).size() == keys.size(); }
  std::int64_t getNumKeys() override { return std::stoll(ask({"count"}).at(0)); }
  void wait(const Fields& keys) override { await_keys(keys, timeout_); }
  void wait(const Fields& keys, const std::chrono::milliseconds& timeout) override { await_keys(keys, timeout); }

 private:
  Fields find(Fields keys) {
    keys.insert(keys.begin(), "get");
    return ask(keys);
  }

  Fields await_keys(const Fields& keys, std::chrono::milliseconds timeout) {
    for (const StoreDeadline deadline(timeout);;) {
      if (Fields found = find(keys); found.size() == keys.size()) return found;
      if (deadline.has_passed()) {
        throw KeyTimeout(c10::str("Timed out after ", timeout.count(), " ms, waiting in the job's store for ",
                                  c10::Join(", ", keys), "."));
      }
      // The wait is at most a tenth longer than it need be.
      std::this_thread::sleep_for(std::min<std::chrono::microseconds>(deadline.elapsed() / 10, backend::kSignalPoll));
    }
  }

  Fields ask(const Fields& request) {
    const std::string frame = comm::codec::frame(request);
    if (frame.size() > kLongestFrame) throw std::invalid_argument("A value for the job's store has over 64 MiB.");
    const std::scoped_lock lock(mutex_);
    // A request that is given up leaves the connection out of step, so it is put back only after the answer.
    comm::BufferedConnection connection = std::move(connection_);
    bool open = connection.is_attached() && connection.send(frame);
    std::string received;
    for (const StoreDeadline deadline(timeout_); open && connection.flush();) {
      TORCH_CHECK_WITH(DistStoreError, !deadline.has_passed(), "Timed out after ", timeout_.count(),
                       " ms, waiting for the job's store on ", address_, " to answer.");
      std::vector polled = {connection.to_poll()};
      comm::wait_for_any(polled, backend::kSignalPoll);
      open = connection.receive(received);
      if (std::optional<Fields> answer = parse(received)) {
        connection_ = std::move(connection);
        return *std::move(answer);
      }
    }
    TORCH_CHECK_WITH(DistNetworkError, false, "The job's store on ", address_, " has closed.");
  }

  std::optional<Fields> parse(std::string& received) const try {
    return take_fields(received);
  } catch (const std::invalid_argument&) {
    TORCH_CHECK_WITH(DistNetworkError, false, "Another program has the port of the job's store on ", address_, ".");
  }

  comm::SideChannel channel_;
  std::string address_;
  int port_;
  std::mutex mutex_;
  comm::BufferedConnection connection_;
};

}  // namespace

c10::intrusive_ptr<c10d::Store> join_store(const comm::SideChannel& channel, const std::string& address, int port,
                                           std::chrono::milliseconds timeout) try {
  auto store = c10::make_intrusive<StoreClient>(channel, address, port, timeout);
  store->getNumKeys();
  return store;
} catch (const c10::DistError&) {
  return {};
}

}  // namespace shoal::survival
